#include "python/gil.h"

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "base/thread.h"
#include "runtime/queue.h"

namespace weft::python {
namespace {

constexpr size_t kLarge = 1 << 20;
constexpr size_t kMuch = 64;
constexpr Duration kJanitorDelay = 100ms;
// Time for the thread that dropped a large array to free it itself, on its next call.
constexpr Duration kLargeDelay = 2ms;

struct Garbage {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<nb::handle> small, large;
  bool janitor_idle = false;
  bool stopping = false;
  std::thread janitor;
};

Garbage& TheGarbage() {
  static Garbage* const garbage = new Garbage;
  return *garbage;
}

void RunJanitor() {
  Garbage& garbage = TheGarbage();
  const auto any = [&] { return !garbage.small.empty() || !garbage.large.empty(); };
  std::unique_lock lock(garbage.mutex);
  while (!garbage.stopping) {
    if (!garbage.changed.wait_for(lock, kJanitorDelay,
                                  [&] { return garbage.stopping || !garbage.large.empty(); }) &&
        !any()) {
      garbage.janitor_idle = true;
      garbage.changed.wait(lock, [&] { return garbage.stopping || any(); });
      garbage.janitor_idle = false;
      continue;
    }
    if (garbage.changed.wait_for(lock, kLargeDelay, [&] { return garbage.stopping; }) || !any()) {
      continue;
    }
    lock.unlock();
    WithGil(CollectGarbage);
    lock.lock();
  }
}

// JAX's exceptions start with their status code, which JAX will put in front again.
std::pair<Code, std::string> SplitCode(const std::string& text, Code otherwise) {
  constexpr std::pair<std::string_view, Code> kCodes[] = {
      {"INVALID_ARGUMENT: ", Code::kInvalidArgument},
      {"DEADLINE_EXCEEDED: ", Code::kDeadlineExceeded},
      {"NOT_FOUND: ", Code::kNotFound},
      {"RESOURCE_EXHAUSTED: ", Code::kResourceExhausted},
      {"FAILED_PRECONDITION: ", Code::kFailedPrecondition},
      {"UNIMPLEMENTED: ", Code::kUnimplemented},
      {"INTERNAL: ", Code::kInternal},
      {"UNAVAILABLE: ", Code::kUnavailable},
      {"UNKNOWN: ", Code::kUnknown}};
  for (const auto& [prefix, code] : kCodes) {
    if (text.starts_with(prefix)) return {code, text.substr(prefix.size())};
  }
  return {otherwise, text};
}

// Raises `exception` in the main thread when it next runs Python code.
void RaiseLater(nb::handle exception) {
  Py_AddPendingCall(
      [](void* raw) {
        const nb::object pending = nb::steal(static_cast<PyObject*>(raw));
        PyErr_SetObject(pending.type().ptr(), pending.ptr());
        return -1;
      },
      exception.inc_ref().ptr());
}

}  // namespace

Gil::Gil() {
  if (!Py_IsInitialized()) throw Error(Code::kCancelled, "weft: Python is shutting down");
  const bool is_new = PyGILState_GetThisThreadState() == nullptr;
  state_ = PyGILState_Ensure();
  // A device's thread keeps its Python thread state, which is slow to make.
  if (is_new && Queue::OnQueueThread()) PyGILState_Ensure();
}

Error ToError(const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) {
    // Ctrl-C or sys.exit() from a signal handler, which the caller must still see as such.
    if (gettid() == getpid()) RaiseLater(error.value());
    return Error(Code::kCancelled, "weft: interrupted by ", nb::inst_name(error.value()).c_str());
  }
  // weft, JAX and drivers raise RuntimeError for what they foresee. Anything else needs a
  // traceback.
  if (!error.matches(PyExc_RuntimeError)) return Error(Code::kInternal, "weft: ", error.what());
  const auto [code, text] = SplitCode(
      nb::str(error.value()).c_str(),
      error.matches(PyExc_NotImplementedError) ? Code::kUnimplemented : Code::kFailedPrecondition);
  return Error(code, text);
}

Held::~Held() {
  Garbage& garbage = TheGarbage();
  std::lock_guard lock(garbage.mutex);
  (size_ >= kLarge ? garbage.large : garbage.small).push_back(object_);
  if (size_ >= kLarge || garbage.janitor_idle) garbage.changed.notify_one();
}

void CollectGarbage() {
  Garbage& garbage = TheGarbage();
  std::vector<nb::handle> large, small;
  {
    std::lock_guard lock(garbage.mutex);
    large.swap(garbage.large);
    if (!Queue::OnQueueThread()) small.swap(garbage.small);
  }
  for (const nb::handle object : large) object.dec_ref();
  for (const nb::handle object : small) object.dec_ref();
}

bool HasMuchGarbage() {
  std::lock_guard lock(TheGarbage().mutex);
  return TheGarbage().small.size() >= kMuch;
}

void StartJanitor() {
  Garbage& garbage = TheGarbage();
  std::lock_guard lock(garbage.mutex);
  if (garbage.stopping || garbage.janitor.joinable()) return;
  garbage.janitor = StartThread("weft-janitor", RunJanitor);
}

void StopJanitor() {
  Garbage& garbage = TheGarbage();
  {
    std::lock_guard lock(garbage.mutex);
    garbage.stopping = true;
  }
  garbage.changed.notify_one();
  if (garbage.janitor.joinable()) garbage.janitor.join();
}

void BlockInterruptibly(const std::function<bool(Duration)>& wait) {
  std::optional<nb::gil_scoped_release> released;
  if (PyGILState_Check()) released.emplace();
  while (!wait(100ms)) {
    if (gettid() != getpid()) continue;
    Gil gil;
    if (PyErr_CheckSignals() == 0) continue;
    // Callers such as NumPy swallow errors, so raise the handler's exception again after them.
    const nb::python_error error;
    RaiseLater(error.value());
    throw Error(Code::kCancelled, "weft: interrupted by a signal");
  }
}

void RaiseInMainThread(const std::string& text) {
  if (gettid() != getpid()) return;
  WithGil([&] {
    const nb::object type = nb::module_::import_("jax.errors").attr("JaxRuntimeError");
    RaiseLater(type(nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"))));
  });
}

}  // namespace weft::python
