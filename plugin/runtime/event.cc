#include "runtime/event.h"

namespace weft {

void Event::Set(std::optional<Error> error) {
  std::vector<Callback> callbacks;
  {
    std::lock_guard lock(mutex_);
    error_ = std::move(error);
    ready_.store(true, std::memory_order_release);
    callbacks.swap(callbacks_);
  }
  set_.notify_all();
  for (const Callback& callback : callbacks) callback(error_);
}

void Event::OnReady(Callback callback) {
  {
    std::lock_guard lock(mutex_);
    if (!ready()) return callbacks_.push_back(std::move(callback));
  }
  callback(error_);
}

bool Event::WaitFor(Duration limit) {
  if (ready()) return true;
  std::unique_lock lock(mutex_);
  return set_.wait_for(lock, limit, [&] { return ready(); });
}

void Event::Await() {
  while (!WaitFor(1h)) continue;
  if (error_) throw *error_;
}

}  // namespace weft
