#include "python/gil.h"

#include <nanobind/stl/string.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "base/queue.h"
#include "base/thread.h"
#include "device/event.h"

namespace weft::python {
namespace {

constexpr size_t kLarge = 1 << 20;
constexpr Duration kJanitorDelay = 100ms;
// Time for the thread that dropped a large array to free it itself, on its next call.
constexpr Duration kLargeDelay = 2ms;

struct Garbage {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<nb::handle> small, large;
  bool janitor_idle = false;
  bool stopping = false;
  Thread janitor;
};

Garbage& TheGarbage() {
  static Garbage* garbage = [] {
    // A forked child has no janitor, and may have been given a lock that is held.
    pthread_atfork(nullptr, nullptr, [] { garbage = new Garbage; });
    return new Garbage;
  }();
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
    Attempt([] { WithGil(CollectGarbage); });  // Python may be shutting down.
    lock.lock();
  }
}

thread_local bool stands_in = false;

bool OnMainThread() { return gettid() == getpid(); }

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
  // A Communicator's thread keeps its Python state, with any thread-local variables.
  if (is_new && Queue::Current() != nullptr && Queue::Current()->keeps_thread())
    PyGILState_Ensure();
}

Error ToError(const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) {
    // Ctrl-C or sys.exit() from a signal handler, which the caller must still see as such.
    if (OnMainThread()) RaiseLater(error.value());
    return Error(Code::kCancelled, "weft: interrupted by ", nb::inst_name(error.value()).c_str());
  }
  // weft, JAX and drivers raise RuntimeError for what they foresee. Anything else needs a
  // traceback.
  if (!error.matches(PyExc_RuntimeError)) return Error(Code::kInternal, "weft: ", error.what());
  std::string text = nb::str(error.value()).c_str();
  if (!nb::hasattr(error.value(), "error_code_string")) {
    return Error(
        error.matches(PyExc_NotImplementedError) ? Code::kUnimplemented : Code::kFailedPrecondition,
        text);
  }
  // A JaxRuntimeError starts with the name of its code, which JAX will put in front again.
  const std::string name = nb::cast<std::string>(error.value().attr("error_code_string")) + ": ";
  const int code = nb::cast<int>(nb::int_(error.value().attr("error_code")));
  return Error(code > 0 ? static_cast<Code>(code) : Code::kUnknown,
               text.substr(text.starts_with(name) ? name.size() : 0));
}

std::optional<Error> AwaitInJaxlib(const std::function<void()>& wait) {
  try {
    wait();
    return std::nullopt;
  } catch (const nb::python_error& first) {
    if (!OnMainThread()) return ToError(first);
    // What has failed raises the same again, and a handler doesn't.
    try {
      wait();
      RaiseLater(first.value());
      return std::nullopt;
    } catch (const nb::python_error& second) {
      if (!second.type().is(first.type())) RaiseLater(first.value());
      return ToError(second);
    }
  }
}

void WaitWithoutGil(const std::function<void()>& wait) {
  std::optional<nb::gil_scoped_release> released;
  if (Py_IsInitialized() && PyGILState_Check()) released.emplace();
  wait();
}

void RunOffMainThread(const std::function<void()>& work) {
  if (!OnMainThread()) return work();
  std::optional<Error> error;
  WaitWithoutGil([&] {
    StartThread("weft-python", [&] {
      stands_in = true;
      error = Attempt(work);
    }).join();
  });
  if (error) throw *error;
}

bool StandsInForMainThread() { return stands_in; }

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
    if (Queue::Current() == nullptr) small.swap(garbage.small);
  }
  for (const nb::handle object : large) object.dec_ref();
  for (const nb::handle object : small) object.dec_ref();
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

bool BlockInterruptibly(const std::function<bool(Duration)>& wait) {
  bool interrupted = false;
  WaitWithoutGil([&] {
    while (!interrupted && !wait(100ms)) {
      if (!OnMainThread()) continue;
      Gil gil;
      interrupted = PyErr_CheckSignals() != 0;
      if (interrupted) RaiseLater(nb::python_error().value());
    }
  });
  return !interrupted;
}

void RaiseInMainThread(const std::string& text) {
  if (!OnMainThread()) return;
  WithGil([&] {
    const nb::object type = nb::module_::import_("jax.errors").attr("JaxRuntimeError");
    RaiseLater(type(nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"))));
  });
}

}  // namespace weft::python
