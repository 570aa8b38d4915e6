#include "base/queue.h"

#include "base/spinner.h"
#include "base/thread.h"

namespace weft {
namespace {

// The next task of a loop in Python usually comes within this long.
constexpr Duration kStayAwake = 150us;
constexpr Duration kStayIdle = 500ms;

thread_local Queue* current_queue = nullptr;

}  // namespace

Queue* Queue::Current() { return current_queue; }

void Queue::Submit(std::function<void()> task) {
  std::unique_lock lock(mutex_);
  if (stopped_) {
    lock.unlock();
    return task();
  }
  if (!running_) {
    // The one before has let go of the lock for good, but may yet run destructors that block.
    if (thread_.joinable()) thread_.detach();
    thread_ = StartThread(name_, [this] { Run(); }, Sigint::kInherited);
    running_ = true;
  }
  tasks_.push_back(std::move(task));
  has_tasks_.store(true, std::memory_order_relaxed);
  work_.notify_one();
}

bool Queue::WaitUntilIdle(Duration limit) {
  std::unique_lock lock(mutex_);
  return idle_.wait_for(lock, limit, [&] { return tasks_.empty() && !busy_; });
}

void Queue::Stop() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  work_.notify_one();
  weft::Thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
}

void Queue::Run() {
  current_queue = this;
  Spinner spinner({}, kStayAwake);
  std::unique_lock lock(mutex_);
  for (;;) {
    if (tasks_.empty()) {
      idle_.notify_all();
      has_tasks_.store(false, std::memory_order_relaxed);
      lock.unlock();
      for (spinner.Reset(); !has_tasks_.load(std::memory_order_relaxed) && spinner.Pause();) {
      }
      lock.lock();
    }
    const auto has_news = [&] { return !tasks_.empty() || stopped_; };
    if (kept_) {
      work_.wait(lock, has_news);
    } else {
      work_.wait_for(lock, kStayIdle, has_news);
    }
    if (tasks_.empty()) break;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    busy_ = true;
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    busy_ = false;
  }
  running_ = false;
}

}  // namespace weft
