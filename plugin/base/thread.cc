#include "base/thread.h"

#include <sys/resource.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstdint>
#include <system_error>

namespace weft {
namespace {

constexpr size_t kLeastStack = 8 << 20;

struct Start {
  std::string name;
  std::function<void()> body;
  Sigint sigint;
};

void* Enter(void* raw) {
  const std::unique_ptr<Start> start(static_cast<Start*>(raw));
  if (start->sigint == Sigint::kBlocked) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  }
  pthread_setname_np(pthread_self(), start->name.substr(0, 15).c_str());
  // XLA's threads may be batch threads, and one that they start must still wake at once.
  if (sched_getscheduler(0) == SCHED_BATCH && sched_getscheduler(getpid()) == SCHED_OTHER) {
    const sched_param none{};
    sched_setscheduler(0, SCHED_OTHER, &none);
  }
  start->body();
  return nullptr;
}

}  // namespace

Thread::Thread(std::string name, std::function<void()> body, Sigint sigint) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  size_t usual = 0;
  pthread_attr_getstacksize(&attributes, &usual);
  pthread_attr_setstacksize(&attributes, std::max(usual, kLeastStack));
  auto start = std::make_unique<Start>(Start{name, std::move(body), sigint});
  pthread_t handle;
  const int error = pthread_create(&handle, &attributes, Enter, start.get());
  pthread_attr_destroy(&attributes);
  if (error != 0) throw std::system_error(error, std::generic_category(), "starting " + name);
  start.release();
  handle_ = handle;
}

void Thread::join() {
  const int error = pthread_join(handle_.value(), nullptr);
  if (error != 0) throw std::system_error(error, std::generic_category(), "joining a thread");
  handle_.reset();
}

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
