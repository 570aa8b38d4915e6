#include "base/crew.h"

#include "base/log.h"
#include "base/thread.h"

namespace weft {

void Crew::Start(std::function<void()> task) {
  std::lock_guard lock(mutex_);
  if (stopping_) return;
  workers_.remove_if([](Worker& worker) { return worker.done && (worker.thread.join(), true); });
  std::list<Worker> added(1);
  added.front().thread = StartThread(name_, [this, task, &done = added.front().done]() mutable {
    try {
      task();
    } catch (...) {
      Log(LogLevel::kDebug, name_, " gave up: ", CurrentError().what());
    }
    task = nullptr;
    done = true;
  });
  workers_.splice(workers_.end(), added);
}

void Crew::CheckRunning() const {
  if (stopping_) throw Error(Code::kCancelled, "this process is closing its connections");
}

void Crew::Pause(Duration duration) {
  std::unique_lock lock(mutex_);
  stopped_.wait_for(lock, duration, [&] { return stopping_.load(); });
}

void Crew::Stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  stopped_.notify_all();
  std::list<Worker> workers = std::move(workers_);
  workers_.clear();
  lock.unlock();
  for (Worker& worker : workers) worker.thread.join();
}

}  // namespace weft
