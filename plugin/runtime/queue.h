#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "base/types.h"

namespace weft {

// Runs tasks in order on a thread of its own, which starts with the first task.
class Queue {
 public:
  explicit Queue(std::string name) : name_(std::move(name)) {}
  ~Queue() { Stop(); }

  static bool OnQueueThread();

  // `task` must not throw. `weight` is the memory that it keeps alive while it waits.
  void Submit(std::function<void()> task, size_t weight = 0, bool quick = false);

  // If nothing is queued or running, takes the queue for the calling thread, until Release. It
  // waits a moment for tasks that are all quick, or a loop that once fell behind would stay so.
  bool TryClaim();
  void Release();

  // These return whether it became so within `limit`.
  bool WaitForRoom(Duration limit);
  bool WaitUntilIdle(Duration limit);

  // Finishes the tasks and ends the thread. Later tasks run on the thread that submits them.
  void Stop();

 private:
  void Run();
  bool HasRoom() const;

  const std::string name_;
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable progress_;
  std::deque<std::pair<std::function<void()>, size_t>> tasks_;
  std::atomic<bool> has_tasks_{false};
  size_t weight_ = 0;
  // Tasks are numbered from 1.
  uint64_t submitted_ = 0;
  uint64_t finished_ = 0;
  uint64_t last_slow_ = 0;
  bool busy_ = false;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace weft
