#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <string>

#include "base/thread.h"
#include "base/types.h"

namespace weft {

// Runs tasks in order on a thread of its own, which starts with the first task.
class Queue {
 public:
  // Unless the thread is kept, it ends when it has been idle for a moment, and another follows.
  enum class Thread { kOnDemand, kKept };

  explicit Queue(std::string name, Thread thread = Thread::kOnDemand)
      : name_(std::move(name)), kept_(thread == Thread::kKept) {}
  ~Queue() { Stop(); }

  // The queue whose thread this is, if any.
  static Queue* Current();

  bool keeps_thread() const { return kept_; }

  // `task` must not throw.
  void Submit(std::function<void()> task);

  // Returns whether it became so within `limit`.
  bool WaitUntilIdle(Duration limit);

  // Finishes the tasks and ends the thread. Later tasks run on the thread that submits them.
  void Stop();

 private:
  void Run();

  const std::string name_;
  const bool kept_;
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable idle_;
  std::deque<std::function<void()>> tasks_;
  std::atomic<bool> has_tasks_{false};
  bool busy_ = false;
  bool running_ = false;
  bool stopped_ = false;
  weft::Thread thread_;
};

}  // namespace weft
