#pragma once

#include <atomic>
#include <memory>

#include "job/node.h"

namespace weft {

// One device's part in a launch that has collectives. Every device of the clique makes one for each
// launch, in the same order, whether or not it gets to run the program.
class DeviceLaunch {
 public:
  // `program` is the fingerprint that peers compare.
  DeviceLaunch(std::shared_ptr<Node> node, std::shared_ptr<const Clique> clique, uint64_t program,
               int device, int lane = 0);
  ~DeviceLaunch();

  // The engine that runs its collectives. The first call waits for the launch's turn.
  Engine& engine();

  // `error` is why it failed here, if it did. The other devices then fail it too. Any thread may
  // call this while no collective of the launch is running, and only the first call counts.
  void End(const std::optional<Error>& error);

 private:
  std::shared_ptr<Node> node_;  // Until its end, so that an old result keeps no old node.
  const std::shared_ptr<const Clique> clique_;
  const uint64_t program_;
  LaunchOrder::Entry entry_;
  std::atomic<Engine*> engine_{nullptr};
  std::atomic<bool> ended_{false};
};

}  // namespace weft
