#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "base/types.h"

namespace weft {

// Runs a launch's collectives one after another on a thread of their own, while the device
// computes. The thread starts with the first, and has the floating-point mode of the one that
// submits that, so it treats subnormals alike.
class Background {
 public:
  static constexpr int kNone = -1;

  struct Job {
    int index = kNone;
    // The index of the job that must have run just before it, which may be submitted later. Jobs
    // that name none run in the order of their submission.
    int after = kNone;
    std::function<void()> work;
    // Called once `work` is destroyed, with whether it ran, and what it threw. It doesn't run after
    // a failure or Cancel, or if the job before it has not come within `patience`.
    std::function<void(bool ran, const std::optional<Error>&)> done;
    // Whether `done` may go on to compute, as XLA does on the thread that ends a future. Those are
    // called in order on a second thread, so that the next job need not wait for them.
    bool computes = false;
  };

  explicit Background(Duration patience = 100ms) : patience_(patience) {}
  ~Background() {
    if (state_) Cancel();
  }

  void Submit(Job job);
  // Says that a job which didn't run here has been done elsewhere.
  void NoteRun(int index);
  // No further job begins.
  void Cancel();

 private:
  struct State;
  std::shared_ptr<State> Change(const std::function<void(State&)>& change);

  const Duration patience_;
  // Made on first use, which most launches never come to.
  std::once_flag made_;
  std::shared_ptr<State> state_;
};

}  // namespace weft
