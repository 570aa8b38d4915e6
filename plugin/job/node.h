// One process's part in one membership of a job: its engines, connections and control traffic.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "collectives/engine.h"
#include "job/hub.h"
#include "job/launch_order.h"
#include "job/membership.h"
#include "job/status.h"
#include "job/watchdog.h"
#include "transport/fabric.h"
#include "transport/listener.h"

namespace weft {

class Node {
 public:
  // `listener` is null in a job of one process, and in one whose `Epochs` answers the calls.
  // `timeout` is how long a collective may go with no progress. With a listener, this calls the
  // hub.
  Node(Topology topology, std::unique_ptr<Listener> listener, Fabric::Options options,
       Duration timeout);
  ~Node();

  // Throws if it can't be reached, unless the job outlives its processes.
  void CallHub();
  // Takes a connection from the listener.
  void Answer(const Hello& hello, ConnectionPtr connection);

  const Topology& topology() const { return topology_; }
  const Fabric& fabric() const { return fabric_; }
  Membership& membership() { return membership_; }
  LaunchOrder& launch_order() { return launch_order_; }
  Duration timeout() const { return timeout_; }
  // Whether this machine has more devices than this process has cores to share with them.
  bool crowded() const { return crowded_; }

  // Lane 0 is for a device's programs. Other lanes carry transfers that must not wait behind them.
  Engine& engine(int device, int lane = 0);

  // A block fails with its launches, whether or not the program looks at their results.
  void NoteFailedLaunch(const Error& error);
  // The first error since the last call.
  std::optional<std::string> TakeFailedLaunch();

  // Tells the job that this process has finished. No engine may be running.
  void Leave(bool explicitly);
  // The last thing before the process exits; see Hub::Outlive. If the job has failed, process 0
  // asks the others to exit once `grace` is over.
  void Linger(Duration limit, Duration grace = {});

  // `as_it_failed` undoes what came of the job's failure: a device is still in the wait that it
  // ended, and a process that left afterwards has not finished.
  NodeStatus Status(bool as_it_failed = false) const;

 private:
  struct Lane {
    Lane(Node& node, int device, int lane);

    Watchdog watchdog;
    Engine engine;
  };

  const Topology topology_;
  const Duration timeout_;
  const bool crowded_;
  Fabric fabric_;
  std::unique_ptr<Hub> hub_;
  Membership membership_;
  LaunchOrder launch_order_;
  mutable std::mutex mutex_;
  std::map<std::pair<int, int>, Lane> lanes_;
  bool left_ = false;
  bool left_in_time_ = false;  // Before any failure.
  std::optional<std::string> failed_launch_;
  uint64_t failed_launches_ = 0;
  std::unique_ptr<Listener> listener_;  // Last, since its thread uses all the rest.
};

}  // namespace weft
