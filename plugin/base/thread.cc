#include "base/thread.h"

#include <sys/resource.h>
#include <sys/syscall.h>

#include <cstdint>

namespace weft {

void WakePromptly() {
  if (sched_getscheduler(0) != SCHED_OTHER) return;
  // The first version of the kernel's sched_attr, which glibc declares only from 2.41.
  const struct {
    uint32_t size = 48, policy = SCHED_OTHER;
    uint64_t flags = 0;
    int32_t nice = getpriority(PRIO_PROCESS, 0);
    uint32_t priority = 0;
    uint64_t slice_ns = 100'000, deadline = 0, period = 0;
  } attributes;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

void WakeInTurn() {
  const sched_param none{};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &none);
}

}  // namespace weft
