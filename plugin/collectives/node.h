// One process's part in a job: its ranks, its connections, and the job's control traffic.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "collectives/control/hub.h"
#include "collectives/control/job.h"
#include "collectives/rank.h"
#include "transport/fabric.h"
#include "transport/switchboard.h"

namespace weft {

class Node {
 public:
  // `switchboard` is null in a job of one process. `timeout` is how long a collective may go with
  // no progress. Throws if process 0 can't be reached.
  Node(Topology topology, std::unique_ptr<Switchboard> switchboard, Fabric::Options options,
       Duration timeout);
  ~Node();

  const Topology& topology() const { return topology_; }
  const Fabric& fabric() const { return fabric_; }
  Job& job() { return job_; }
  Duration timeout() const { return timeout_; }
  // Whether this machine has more devices than this process has cores to share with them.
  bool crowded() const { return crowded_; }

  // Lane 0 is for a device's programs. Other lanes carry transfers that must not wait behind them.
  Rank& rank(int device, int lane = 0);

  // Tells the job that this process has finished. No rank may be running.
  void Leave(bool explicitly);
  // The last thing before the process exits; see Hub::Outlive. If the job has failed, process 0
  // asks the others to exit once `grace` is over.
  void Linger(Duration limit, Duration grace = {});

  // A JSON object: the job's failure, if any, and each rank's status.
  std::string Status() const;

 private:
  void Answer(const Hello& hello, Fd socket);

  const Topology topology_;
  const Duration timeout_;
  const bool crowded_;
  Fabric fabric_;
  std::unique_ptr<Hub> hub_;
  Job job_;
  mutable std::mutex mutex_;
  std::map<std::pair<int, int>, std::unique_ptr<Rank>> ranks_;
  bool left_ = false;
  std::unique_ptr<Switchboard> switchboard_;  // Last, since its thread uses all the rest.
};

// Asks a process of a running job for its Node::Status.
std::string QueryStatus(const std::string& address, int port, const Keys& keys, Duration limit);

}  // namespace weft
