#include "base/spinner.h"

#include <sched.h>

#include <algorithm>
#include <utility>

namespace weft {
namespace {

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
  if (spin_ > Duration()) Relax();
  const Time now = now_ = Clock::now();
  if (std::exchange(is_new_, false)) start_ = now;
  if (now - start_ < spin_) return true;
  if (now - start_ >= limit_ || now < rest_until_) return false;
  sched_yield();
  const Time after = now_ = Clock::now();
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
