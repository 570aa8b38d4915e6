#include "runtime/client.h"

#include "device/forked.h"

namespace weft {
namespace {

std::string ThreadName(const Stream& stream) {
  constexpr const char* kNames[] = {"device", "launch", "transfer", "host"};
  return Cat("weft-", kNames[static_cast<int>(stream.kind)], "-", stream.device);
}

}  // namespace

Client::Client(std::shared_ptr<Epochs> epochs, std::shared_ptr<Device> device,
               std::unique_ptr<Compiler> compiler, std::unique_ptr<Host> host,
               std::vector<DeviceInfo> devices, std::string version)
    : epochs_(std::move(epochs)),
      topology_(node()->topology()),
      device_(std::move(device)),
      forked_device_(ForForkedChild(*device_)),
      compiler_(std::move(compiler)),
      host_(std::move(host)),
      devices_(std::move(devices)),
      version_(std::move(version)),
      handed_over_(devices_.size(), Event::Succeeded()) {
  if (std::cmp_not_equal(devices_.size(), topology().num_devices())) {
    throw Error(Code::kInvalidArgument, "weft: the device list does not match the topology");
  }
  for (int id = 0; id < topology().num_devices(); ++id) {
    usages_.push_back(topology().is_local(id) ? std::make_shared<Usage>() : nullptr);
  }
}

void Client::RequireThreads(const std::string& what) const {
  if (forked()) throw Error(Code::kFailedPrecondition, "weft: ", what, ". ", kForkAdvice);
  if (stopped_) throw Error(Code::kFailedPrecondition, "weft: ", what, ", but Python is exiting.");
}

void Client::Submit(const Stream& stream, std::function<void()> task) {
  if (forked() || stopped_) return task();
  std::unique_lock lock(mutex_);
  auto found = queues_.find(stream);
  if (found == queues_.end()) {
    // A Communicator may keep state in the thread that calls it.
    const bool keep = stream.kind == Stream::Kind::kCollectives && !device_->in_program();
    found = queues_
                .try_emplace(stream, ThreadName(stream),
                             keep ? Queue::Thread::kKept : Queue::Thread::kOnDemand)
                .first;
  }
  lock.unlock();
  found->second.Submit(std::move(task));
}

ContentsPtr Client::MakeContents(int device, const Shape& shape, EventPtr issued, EventPtr ready,
                                 ArrayPtr array) const {
  return std::make_shared<Contents>(usages_[device], shape.device_size(), std::move(issued),
                                    std::move(ready), std::move(array));
}

ContentsPtr Client::Read(const Buffer& buffer) const {
  ContentsPtr contents = buffer.contents();
  if (contents->ready->ready() || !forked()) return contents;
  const EventPtr never = Event::Failed(NotReadyAtFork());
  return MakeContents(buffer.device(), buffer.shape(), never, never);
}

Statistics Client::MemoryStats(int id) const {
  Statistics statistics = device().MemoryStats(id);
  if (!statistics.empty()) return statistics;
  const Usage& usage = *usages_[id];
  return {{"bytes_in_use", usage.in_use},
          {"peak_bytes_in_use", usage.peak},
          {"num_allocs", usage.count},
          {"largest_alloc_size", usage.largest}};
}

std::vector<Queue*> Client::Queues(std::optional<Stream::Kind> kind) {
  std::lock_guard lock(mutex_);
  std::vector<Queue*> queues;
  // In the order of their kinds, in which the earlier feed the later.
  for (auto& [stream, queue] : queues_) {
    if (kind.value_or(stream.kind) == stream.kind) queues.push_back(&queue);
  }
  return queues;
}

bool Client::Drain(Duration limit) {
  const Time deadline = Clock::now() + limit;
  while (const EventPtr launch = backlog_.Any()) {
    if (!launch->WaitFor(deadline - Clock::now())) return false;
  }
  return std::ranges::all_of(
      Queues(), [&](Queue* queue) { return queue->WaitUntilIdle(deadline - Clock::now()); });
}

bool Client::Settle(Duration limit) {
  const Time deadline = Clock::now() + limit;
  const auto is_idle = [&](Queue* queue) { return queue->WaitUntilIdle(deadline - Clock::now()); };
  return std::ranges::all_of(Queues(Stream::Kind::kTransfer), is_idle) &&
         node()->launch_order().WaitUntilIdle(deadline - Clock::now());
}

void Client::Stop() {
  if (stopped_.exchange(true)) return;
  for (Queue* queue : Queues()) queue->Stop();
  device_->Stop();
  TrimHostMemory();
}

}  // namespace weft
