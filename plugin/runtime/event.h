#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/types.h"

namespace weft {

// Something that happens once, and either succeeds or fails. Any thread may use it.
class Event {
 public:
  using Callback = std::function<void(const std::optional<Error>&)>;

  bool ready() const { return ready_.load(std::memory_order_acquire); }
  // Only once it is ready.
  const std::optional<Error>& error() const { return error_; }

  // Runs the callbacks on this thread.
  void Set(std::optional<Error> error = std::nullopt);
  // Runs `callback` at once if the event is ready.
  void OnReady(Callback callback);
  // Returns whether it is ready.
  bool WaitFor(Duration limit);
  // Throws its error, if it has one. Whatever will set the event has its own deadline.
  void Await();

 private:
  std::atomic<bool> ready_{false};
  std::optional<Error> error_;
  std::mutex mutex_;
  std::condition_variable set_;
  std::vector<Callback> callbacks_;
};

}  // namespace weft
