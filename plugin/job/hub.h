// The centre of the control star, a thread of the first member. It passes notices on in one order,
// so that all processes name the same culprit, and it works out who waits for whom. It needs no
// GIL.
#pragma once

#include <condition_variable>
#include <mutex>

#include "base/thread.h"
#include "job/notice.h"
#include "transport/topology.h"

namespace weft {

class Hub {
 public:
  // A process that is silent for `timeout` while others wait for it at their exit fails the job.
  Hub(const Topology& topology, Duration timeout);
  ~Hub();

  // Takes a process's control connection.
  void Admit(int process, ConnectionPtr connection);

  // Whether every other process has exited within `limit`. A failed job doesn't wait for silent
  // ones.
  bool WaitUntilAlone(Duration limit);
  // JAX aborts any process that outlives process 0. So those that remain after `limit` are told to
  // exit now, and get a moment more.
  void Outlive(Duration limit);

 private:
  struct Member {
    std::optional<NoticeStream> stream;
    bool admitted = false;
    bool left = false;  // Or was lost.
    Time heard = Clock::now();
    std::vector<Stall> stalls;
  };

  void Run();
  void Serve(int process, bool check_health);
  void Handle(int process, Notice notice);
  void Beat();
  void Announce(const Notice& notice);
  void Fail(notice::Failure failure);
  // Fails the job, unless it is one that outlives its processes.
  void Lose(int process, Code code, std::string cause);
  void CountOut(Member& member);

  const Topology& topology_;
  const Duration timeout_;
  const std::shared_ptr<Waker> waker_ = std::make_shared<Waker>();
  std::mutex mutex_;
  std::condition_variable member_gone_;
  std::vector<Member> members_;
  std::vector<Notice> missed_;  // For the processes that have yet to connect.
  Time last_beat_ = Clock::now();
  int admitted_ = 0;
  int left_ = 0;
  bool all_explicitly_ = true;
  bool failed_ = false;
  bool closing_ = false;
  bool stopping_ = false;
  Thread thread_;
};

}  // namespace weft
