// Tasks that wait for a peer, each on a thread of its own so that none holds up another.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <string>

#include "base/thread.h"
#include "base/types.h"

namespace weft {

// Any thread may call it.
class Crew {
 public:
  explicit Crew(std::string name) : name_(std::move(name)) {}
  ~Crew() { Stop(); }

  // What `task` throws is logged. After Stop, it is not run.
  void Start(std::function<void()> task);

  // Throws once Stop has been called. A task that waits calls it several times a second.
  void CheckRunning() const;

  // Sleeps, but no longer than until Stop is called.
  void Pause(Duration duration);

  // Returns when every task has ended.
  void Stop();

 private:
  struct Worker {
    Thread thread;
    std::atomic<bool> done{false};
  };

  const std::string name_;
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable stopped_;
  std::list<Worker> workers_;
};

}  // namespace weft
