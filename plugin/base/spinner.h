// The start of every wait on the data path: poll for a moment before paying for a sleep.
#pragma once

#include <atomic>
#include <thread>

#include "base/types.h"

namespace weft {

// Polling wins when the awaited thread has a core of its own, and yielding wins when it needs this
// one. Both lose to an unrelated busy process, which keeps the core for a whole time slice, so a
// slow yield switches polling off for a while and waits go straight to sleep.
class Spinner {
 public:
  // `spin` is how long to keep the core; the thread then yields it until `limit`.
  Spinner(Duration spin, Duration limit) : spin_(spin), limit_(limit) {}

  // Starts a new wait.
  void Reset() { is_new_ = true; }

  // Waits a moment. Returns false when the caller should sleep instead.
  bool Pause();
  // When the latest pause ended.
  Time now() const { return now_; }

 private:
  Duration spin_;
  Duration limit_;
  bool is_new_ = true;
  int slow_yields_ = 0;
  Time start_;
  Time now_;
  Time rest_until_;
};

// For a lock that one thread takes millions of times a second, and others seldom and briefly.
class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

// The number of cores that this process may run on.
int UsableCores();

}  // namespace weft
