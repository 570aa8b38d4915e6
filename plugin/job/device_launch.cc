#include "job/device_launch.h"

namespace weft {

DeviceLaunch::DeviceLaunch(std::shared_ptr<Node> node, std::shared_ptr<const Clique> clique,
                           uint64_t program, int device, int lane)
    : node_(std::move(node)), clique_(std::move(clique)), program_(program) {
  const Topology& topology = node_->topology();
  const std::vector<int>& devices = clique_->devices;
  const int first = topology.first_device(topology.self());
  const int end = first + topology.process(topology.self()).num_devices;
  const int local =
      std::ranges::lower_bound(devices, end) - std::ranges::lower_bound(devices, first);
  entry_ = {{clique_->id}, device, lane, local, local < std::ssize(devices)};
  node_->launch_order().Add(entry_);
}

DeviceLaunch::~DeviceLaunch() {
  if (!ended_) End(Error(Code::kCancelled, "it was never started"));
}

Engine& DeviceLaunch::engine() {
  if (ended_) throw Error(Code::kFailedPrecondition, "weft: a collective ran after its launch");
  if (engine_ == nullptr) {
    const Failures failures = node_->launch_order().AwaitTurn(entry_);
    Engine& engine = node_->engine(entry_.device, entry_.lane);
    engine.BeginLaunch(*clique_,
                       {.launch = entry_.launch, .program = program_, .failures = failures});
    engine_ = &engine;
  }
  return *engine_;
}

void DeviceLaunch::End(const std::optional<Error>& error) {
  if (ended_.exchange(true)) return;
  const std::shared_ptr<Node> node = std::move(node_);
  Membership& membership = node->membership();
  if (error && !membership.WhyBroken(*clique_) && !membership.WhyAborted(entry_.launch)) {
    membership.Abort(entry_.launch,
                     Cat("the launch failed on ", node->topology().DescribeDevice(entry_.device),
                         ": ", error->what()));
  }
  if (error) node->NoteFailedLaunch(*error);
  if (Engine* engine = engine_) engine->EndLaunch();
  node->launch_order().End(entry_, error.has_value());
}

}  // namespace weft
