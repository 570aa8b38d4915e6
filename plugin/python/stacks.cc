// Python's stacks, for a thread that has no GIL and may not be able to get it.
//
// With the GIL, Python describes them. If that can't be had, its holder is in a long native call.
// faulthandler's signal handler needs no GIL, and the stacks stand still, but they could move while
// it reads them. So a child that shares this process's memory calls it: a bad pointer then ends
// only the child.
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <future>

#include "base/thread.h"
#include "job/status.h"
#include "python/bindings.h"

namespace weft::python {
namespace {

constexpr Duration kWaitForGil = 200ms;
constexpr Duration kWaitForText = 500ms;
constexpr size_t kChildStack = 256 << 10;
constexpr size_t kMostText = 4 << 20;

class StackReader {
 public:
  // faulthandler is to write to `fd` on `signal`.
  StackReader(int fd, int signal, uint64_t main_thread, nb::object describe)
      : fd_(fd), signal_(signal), main_thread_(main_thread), describe_(std::move(describe)) {
    struct sigaction action;
    sigaction(signal, nullptr, &action);
    handler_ = action.sa_handler;
  }

  std::optional<Stacks> Take() {
    std::lock_guard lock(taking_);
    if (!with_gil_.valid() || with_gil_.wait_for(0s) == std::future_status::ready) {
      std::packaged_task<std::string()> task([this] { return DumpWithGil(); });
      is_describing_ = false;
      with_gil_ = task.get_future();
      StartThread("weft-stacks", std::move(task)).detach();
    }
    with_gil_.wait_for(kWaitForGil);
    const bool holds_gil =
        with_gil_.wait_for(is_describing_ ? kWaitForText : 0s) != std::future_status::ready;
    std::string text = holds_gil ? DumpFromChild() : with_gil_.get();
    if (text.empty()) return std::nullopt;
    return Stacks{std::move(text), main_thread_, holds_gil};
  }

  // Python kills a thread that asks for the GIL once it has begun to finalize.
  void Close() {
    std::lock_guard lock(interpreter_);
    is_closed_ = true;
  }

 private:
  std::string DumpWithGil() {
    std::lock_guard lock(interpreter_);
    if (is_closed_) return "";
    return WithGil([&] {
      is_describing_ = true;
      return nb::cast<std::string>(describe_.get()());
    });
  }

  std::string DumpFromChild() {
    if (lseek(fd_, 0, SEEK_SET) != 0) return "";
    std::vector<std::byte> stack(kChildStack);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const pid_t child =
        clone(Child, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK | CLONE_FILES, this);
    int status = -1;
    if (child > 0) waitpid(child, &status, __WCLONE);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (status != 0) return "";
    std::string text(std::min<size_t>(lseek(fd_, 0, SEEK_CUR), kMostText), '\0');
    text.resize(std::max<ssize_t>(pread(fd_, text.data(), text.size(), 0), 0));
    return text;
  }

  static int Child(void* reader) {
    sigset_t fatal;
    sigemptyset(&fatal);
    for (const int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGALRM}) {
      signal(number, [](int) { _exit(1); });
      sigaddset(&fatal, number);
    }
    sigprocmask(SIG_UNBLOCK, &fatal, nullptr);
    alarm(1);
    const auto& self = *static_cast<const StackReader*>(reader);
    self.handler_(self.signal_);
    _exit(0);
  }

  const int fd_;
  const int signal_;
  const uint64_t main_thread_;
  const Held describe_;
  void (*handler_)(int);

  std::mutex taking_, interpreter_;
  std::future<std::string> with_gil_;
  std::atomic<bool> is_describing_{false};
  bool is_closed_ = false;
};

}  // namespace

void BindStacks(nb::module_& module) {
  static StackReader* reader = nullptr;  // It lasts as long as the process.
  module.def("offer_stacks", [](int fd, int signal, uint64_t main_thread, nb::object describe) {
    reader = new StackReader(fd, signal, main_thread, std::move(describe));
    SetStackSource([] { return reader->Take(); });
  });
  module.def(
      "withdraw_stacks",
      [] {
        if (reader != nullptr) reader->Close();
      },
      WithoutGil());
}

}  // namespace weft::python
