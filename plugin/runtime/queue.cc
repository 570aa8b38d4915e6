#include "runtime/queue.h"

#include "base/spinner.h"
#include "base/thread.h"

namespace weft {
namespace {

// Python may run this far ahead of a device; less far if it keeps feeding it data from the host.
constexpr size_t kMostTasks = 4096;
constexpr size_t kMostHeavyTasks = 32;
constexpr size_t kMostWeight = 256 << 20;
// The next task of a loop in Python usually comes within this long.
constexpr Duration kStayAwake = 150us;
constexpr Duration kCatchUp = 1ms;

thread_local bool on_queue_thread = false;

}  // namespace

bool Queue::OnQueueThread() { return on_queue_thread; }

void Queue::Submit(std::function<void()> task, size_t weight, bool quick) {
  std::unique_lock lock(mutex_);
  if (stopped_) {
    lock.unlock();
    return task();
  }
  if (!thread_.joinable()) thread_ = StartThread(name_, [this] { Run(); });
  tasks_.emplace_back(std::move(task), weight);
  weight_ += weight;
  ++submitted_;
  if (!quick) last_slow_ = submitted_;
  lock.unlock();
  has_tasks_.store(true, std::memory_order_relaxed);
  work_.notify_one();
}

bool Queue::TryClaim() {
  std::unique_lock lock(mutex_);
  const auto caught_up = [&] { return finished_ == submitted_; };
  if (!caught_up() && finished_ >= last_slow_ && !progress_.wait_for(lock, kCatchUp, caught_up)) {
    last_slow_ = finished_ + 1;
  }
  return caught_up() && !std::exchange(busy_, true);
}

void Queue::Release() {
  std::lock_guard lock(mutex_);
  busy_ = false;
  if (!tasks_.empty()) work_.notify_one();
  progress_.notify_all();
}

bool Queue::HasRoom() const {
  return tasks_.size() < (weight_ > kMostWeight ? kMostHeavyTasks : kMostTasks);
}

bool Queue::WaitForRoom(Duration limit) {
  std::unique_lock lock(mutex_);
  return HasRoom() || progress_.wait_for(lock, limit, [&] { return HasRoom(); });
}

bool Queue::WaitUntilIdle(Duration limit) {
  std::unique_lock lock(mutex_);
  return progress_.wait_for(lock, limit, [&] { return tasks_.empty() && !busy_; });
}

void Queue::Stop() {
  {
    std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  work_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Queue::Run() {
  on_queue_thread = true;
  Spinner spinner({}, kStayAwake);
  std::unique_lock lock(mutex_);
  for (;;) {
    if (tasks_.empty()) {
      has_tasks_.store(false, std::memory_order_relaxed);
      lock.unlock();
      for (spinner.Reset(); !has_tasks_.load(std::memory_order_relaxed) && spinner.Pause();) {
      }
      lock.lock();
    }
    work_.wait(lock, [&] { return tasks_.empty() ? stopped_ : !busy_; });
    if (tasks_.empty()) return;
    std::function<void()> task = std::move(tasks_.front().first);
    weight_ -= tasks_.front().second;
    tasks_.pop_front();
    busy_ = true;
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    ++finished_;
    busy_ = false;
    progress_.notify_all();
  }
}

}  // namespace weft
