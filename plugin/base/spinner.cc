#include "base/spinner.h"

#include <sched.h>

#include <algorithm>

namespace weft {
namespace {

constexpr unsigned kRoundsPerClock = 8;
constexpr Duration kSlowYield = 1ms;
constexpr Duration kRest = 100ms;
// Each slow yield adds this much and each quick one takes 1 away, so a rare one is forgiven.
constexpr int kSlowYieldWeight = 8;
constexpr int kSlowYieldLimit = 2 * kSlowYieldWeight;

void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

bool Spinner::Pause() {
  // Reading the clock takes longer than a round does.
  const unsigned every = spin_ > Duration() ? kRoundsPerClock : 1;
  if (++rounds_ % every != 0) {
    Relax();
    return true;
  }
  const Time now = Clock::now();
  if (rounds_ == every) start_ = now;
  if (now - start_ < spin_) {
    Relax();
    return true;
  }
  if (now - start_ >= limit_ || now < rest_until_) return false;
  sched_yield();
  const Time after = Clock::now();
  if (after - now < kSlowYield) {
    slow_yields_ = std::max(slow_yields_ - 1, 0);
  } else if ((slow_yields_ += kSlowYieldWeight) >= kSlowYieldLimit) {
    slow_yields_ = kSlowYieldWeight;
    rest_until_ = after + kRest;
  }
  return true;
}

int UsableCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace weft
