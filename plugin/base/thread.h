#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

#include <string>
#include <thread>
#include <utility>

namespace weft {

// How this thread is scheduled beside others on its core. Each leaves a policy that the user chose
// as it is, and costs only speed where the kernel refuses.
// It takes the core when it wakes, by asking for the shortest time slice. That needs Linux 6.12.
void WakePromptly();
// It never takes the core from a running thread when it wakes.
void WakeInTurn();

// Starts a named thread that never takes SIGINT, which must wake Python's main thread.
template <typename Body>
std::thread StartThread(std::string name, Body body) {
  return std::thread([name = std::move(name), body = std::move(body)]() mutable {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    pthread_setname_np(pthread_self(), name.substr(0, 15).c_str());
    // XLA's threads may be batch threads, and one that they start must still wake at once.
    if (sched_getscheduler(0) == SCHED_BATCH && sched_getscheduler(getpid()) == SCHED_OTHER) {
      const sched_param none{};
      sched_setscheduler(0, SCHED_OTHER, &none);
    }
    body();
  });
}

}  // namespace weft
