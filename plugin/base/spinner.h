// The start of every wait on the data path: poll for a moment before paying for a sleep.
#pragma once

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
  void Reset() { rounds_ = 0; }

  // Waits a moment. Returns false when the caller should sleep instead.
  bool Pause();

 private:
  Duration spin_;
  Duration limit_;
  unsigned rounds_ = 0;
  int slow_yields_ = 0;
  Time start_;
  Time rest_until_;
};

// The number of cores that this process may run on.
int UsableCores();

}  // namespace weft
