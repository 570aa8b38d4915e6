// Numbers the launches that have collectives, gives each its turn on a device, and remembers which
// have failed.
//
// A launch can fail on one process after its last collective, and succeed on the others. If that
// process then tries again, its second try meets their next step. So each frame says which of its
// clique's launches have failed in the sender's process, and a receiver that knows otherwise
// refuses it.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>

#include "base/types.h"
#include "collectives/frame.h"

namespace weft {

// Any thread may call it.
class LaunchOrder {
 public:
  // One device's part in a launch.
  struct Entry {
    LaunchId launch;
    int device;
    int lane;
    int local_devices;  // How many of the clique's devices are in this process.
    bool has_peers;     // Whether any are not.
    uint64_t turn = 0;
  };

  // Fills in the launch's number and its turn.
  void Add(Entry& entry);
  // Waits for the device's earlier launches to end. If the clique has other processes, it also
  // waits for the clique's earlier launches on this one's other devices, to know how they went.
  Failures AwaitTurn(const Entry& entry);
  // It need not have had its turn.
  void End(const Entry& entry, bool failed);

  // Whether that launch, or a later one of its clique, has failed on the device and had its turn.
  bool HasFailedSince(int device, int lane, LaunchId launch);

  // Whether all that have been added end within `limit`.
  bool WaitUntilIdle(Duration limit);

 private:
  struct Outcome {
    int ended = 0;
    bool failed = false;
  };
  struct CliqueState {
    std::map<int, uint64_t> added;  // By device.
    uint64_t settled = 0;           // Launches up to this one have ended on every local device,
    Failures failures;              // and these are the failed ones among them.
    std::deque<Outcome> unsettled;
  };
  struct LaneState {
    uint64_t added = 0;
    uint64_t turn = 0;
    std::map<uint64_t, std::optional<LaunchId>> ended;  // Ahead of their turns, and if they failed.
    std::map<uint64_t, uint64_t> latest_failure;        // By clique.
  };

  std::mutex mutex_;
  std::condition_variable ended_;
  std::map<uint64_t, CliqueState> cliques_;
  std::map<std::pair<int, int>, LaneState> lanes_;
  uint64_t running_ = 0;
};

}  // namespace weft
