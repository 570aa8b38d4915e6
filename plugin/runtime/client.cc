#include "runtime/client.h"

namespace weft {

Client::Client(std::shared_ptr<Node> node, std::unique_ptr<Driver> driver,
               std::vector<DeviceInfo> devices, std::string version)
    : node_(std::move(node)),
      driver_(std::move(driver)),
      devices_(std::move(devices)),
      version_(std::move(version)) {
  if (std::cmp_not_equal(devices_.size(), topology().num_devices())) {
    throw Error(Code::kInvalidArgument, "weft: the device list does not match the topology");
  }
}

Queue& Client::queue(int device, int lane) {
  std::lock_guard lock(mutex_);
  auto found = queues_.find({device, lane});
  if (found == queues_.end()) {
    const std::string name = device < 0  ? "weft-host"
                             : lane == 0 ? Cat("weft-device-", device)
                                         : "weft-transfer";
    found = queues_.try_emplace({device, lane}, name).first;
    if (stopped_) found->second.Stop();
  }
  return found->second;
}

std::vector<Queue*> Client::Queues() {
  std::lock_guard lock(mutex_);
  std::vector<Queue*> queues;
  // The host's queue last, since the others feed it.
  for (auto it = queues_.rbegin(); it != queues_.rend(); ++it) queues.push_back(&it->second);
  return queues;
}

bool Client::Drain(Duration limit) {
  const Time deadline = Clock::now() + limit;
  return std::ranges::all_of(
      Queues(), [&](Queue* queue) { return queue->WaitUntilIdle(deadline - Clock::now()); });
}

void Client::Stop() {
  {
    std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  for (Queue* queue : Queues()) queue->Stop();
}

}  // namespace weft
