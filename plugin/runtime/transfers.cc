#include "runtime/transfers.h"

#include "job/device_launch.h"
#include "runtime/copies.h"

namespace weft {
namespace {

// One end of one copy.
class TransferEnd {
 public:
  TransferEnd(Client& client, int source, int target, int device, ShapePtr shape)
      : client_(&client),
        source_(source),
        target_(target),
        device_(device),
        shape_(std::move(shape)) {
    client.RequireThreads("a copy between processes needs their connection");
    const Topology& topology = client.topology();
    if (!topology.has_device(source) || !topology.has_device(target) || source == target) {
      throw Error(Code::kInvalidArgument, "weft: cannot copy from device ", source, " to device ",
                  target, " in a job of ", topology.num_devices(), " devices");
    }
  }

  Stream stream() const { return {Stream::Kind::kTransfer, device_, lane()}; }

  // `prepare` returns the memory to send or fill, and `finish` takes it. If either throws, the
  // copy has failed on both ends.
  template <typename Prepare, typename Finish>
  std::optional<Error> Run(Prepare prepare, Finish finish) const {
    const std::shared_ptr<Node> node = client_->node();
    const auto [low, high] = std::minmax(source_, target_);
    DeviceLaunch launch(node, std::make_shared<Clique>(Clique{{low, high}, uint64_t(lane())}), 0,
                        device_, lane());
    const std::optional<Error> error = Attempt([&] {
      const HostMemory memory = prepare();
      Dims type = shape_->dims;
      type.push_back(static_cast<int64_t>(shape_->type));
      Dims sent = type;
      const MutableBytes parts[] = {std::as_writable_bytes(std::span(sent)),
                                    {memory.get(), shape_->host_size()}};
      const Operation copy{
          .kind = OpKind::kBroadcast,
          .label = Cat("device_put of ", parts[1].size(), " bytes from device ", source_, " to ",
                       target_),
          .group = std::make_shared<Group>(std::vector{source_, target_}, device_, node->fabric())};
      launch.engine().Run(copy, std::vector<Bytes>{parts[0], parts[1]}, parts);
      if (sent != type) {
        throw Error(Code::kFailedPrecondition, "weft: ", copy.label, " failed: the sender's array ",
                    "has another shape or type. Both must make their copies in the same order.");
      }
      finish(memory);
    });
    launch.End(error);
    return error;
  }

 private:
  int lane() const { return 1 + source_ * client_->topology().num_devices() + target_; }

  Client* client_;
  int source_, target_, device_;
  ShapePtr shape_;
};

}  // namespace

EventPtr SendToDevice(Client& client, const Buffer& buffer, int target) {
  const TransferEnd transfer(client, buffer.device(), target, buffer.device(),
                             buffer.shared_shape());
  const ContentsPtr from = client.Read(buffer);
  // Finding the built-in driver's memory takes the GIL, which is easier to get now than later.
  if (client.device().in_program() && from->ready->succeeded() &&
      client.device().CanView(*from->array)) {
    client.device().View(from->array);
  }
  auto done = std::make_shared<Event>();
  client.Submit(transfer.stream(), [&client, transfer, from, done] {
    done->Set(transfer.Run([&] { return ReadRows(client, *from); }, [](const HostMemory&) {}));
  });
  return done;
}

ContentsPtr ReceiveFromDevice(Client& client, int device, const ShapePtr& shape, int source) {
  const TransferEnd transfer(client, source, device, device, shape);
  ContentsPtr to =
      client.MakeContents(device, *shape, std::make_shared<Event>(), std::make_shared<Event>());
  client.Submit(transfer.stream(), [&client, transfer, own = to, shape, device]() mutable {
    const EventPtr issued = own->issued, ready = own->ready;
    const std::optional<Error> error =
        transfer.Run([&] { return AllocateHost(shape->host_size()); },
                     [&](const HostMemory& rows) {
                       const Dims strides = Shape(shape->type, shape->dims).HostStrides();
                       own->array = client.device().Put(device, shape, {rows.get(), strides, rows});
                     });
    const EventPtr put = error ? Event::Failed(*error) : own->array->ready;
    own.reset();
    issued->Set(error);
    Forward(*put, ready);
  });
  return to;
}

}  // namespace weft
