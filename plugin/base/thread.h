#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

#include <functional>
#include <memory>
#include <optional>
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

// SIGINT must wake Python's main thread, so weft's threads block it. One that runs a user's code
// keeps its starter's mask, since any process that the code starts would inherit the block.
enum class Sigint { kBlocked, kInherited };

// As std::thread, with a name and at least the 8 MiB of stack that XLA's threads have. Under
// `ulimit -s unlimited` the default is 2 MiB, which LAPACK or a deep program overruns.
class Thread {
 public:
  Thread() = default;
  Thread(std::string name, std::function<void()> body, Sigint sigint);
  Thread(Thread&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Thread& operator=(Thread other) noexcept { return std::swap(handle_, other.handle_), *this; }
  ~Thread() {
    if (joinable()) detach();
  }

  bool joinable() const { return handle_.has_value(); }
  void join();
  void detach() { pthread_detach(std::exchange(handle_, {}).value()); }

 private:
  std::optional<pthread_t> handle_;
};

template <typename Body>
Thread StartThread(std::string name, Body body, Sigint sigint = Sigint::kBlocked) {
  // A std::function can't hold what is only movable.
  return {std::move(name), [held = std::make_shared<Body>(std::move(body))] { (*held)(); }, sigint};
}

}  // namespace weft
