#include "runtime/background.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "base/thread.h"
#include "device/event.h"

namespace weft {

// The threads share it, since the last `done` may be the end of the launch.
struct Background::State {
  auto Next() {
    return std::ranges::find_if(
        jobs, [&](const Job& job) { return job.after == kNone || job.after == last; });
  }

  void Serve(Duration patience) {
    WakePromptly();
    std::unique_lock lock(mutex);
    has_begun = true;
    begun.notify_all();
    for (;;) {
      changed.wait(lock, [&] { return stopped || !jobs.empty(); });
      if (jobs.empty()) break;
      const bool runs = changed.wait_for(lock, patience, [&] {
        return stopped || Next() != jobs.end();
      }) && !stopped;
      const auto chosen = runs ? Next() : jobs.begin();
      Job job = std::move(*chosen);
      jobs.erase(chosen);
      lock.unlock();
      const std::optional<Error> error = runs ? Attempt(job.work) : std::nullopt;
      job.work = nullptr;
      lock.lock();
      if (runs) last = job.index;
      stopped |= error.has_value();
      std::function<void()> report = std::bind_front(std::exchange(job.done, nullptr), runs, error);
      if (job.computes) reports.push_back(std::exchange(report, nullptr));
      lock.unlock();
      job.computes ? reported.notify_one() : std::exchange(report, nullptr)();
      lock.lock();
    }
    has_thread = false;
    reported.notify_one();
  }

  void Report() {
    // Waking must not take the core from the thread that is about to begin the next job.
    WakeInTurn();
    std::unique_lock lock(mutex);
    for (;;) {
      reported.wait(lock, [&] { return !reports.empty() || !has_thread; });
      if (reports.empty()) break;
      std::function<void()> report = std::move(reports.front());
      reports.pop_front();
      lock.unlock();
      std::exchange(report, nullptr)();
      lock.lock();
    }
    has_reporter = false;
  }

  std::mutex mutex;
  std::condition_variable begun, changed, reported;
  std::deque<Job> jobs;
  std::deque<std::function<void()>> reports;
  int last = kNone;
  bool stopped = false;
  bool has_thread = false;
  bool has_begun = false;
  bool has_reporter = false;
};

std::shared_ptr<Background::State> Background::Change(const std::function<void(State&)>& change) {
  std::call_once(made_, [&] { state_ = std::make_shared<State>(); });
  const std::shared_ptr<State> held = state_;
  {
    std::lock_guard lock(held->mutex);
    change(*held);
  }
  // With the lock held, the thread would take this one's core only to sleep again.
  held->changed.notify_one();
  return held;
}

void Background::Submit(Job job) {
  const std::shared_ptr<State> held = Change([&](State& state) {
    if (!state.has_thread) {
      StartThread("weft-collective", [held = state_, patience = patience_] {
        held->Serve(patience);
      }).detach();
      state.has_thread = true;
    }
    if (job.computes && !state.has_reporter) {
      StartThread("weft-program", [held = state_] { held->Report(); }, Sigint::kInherited).detach();
      state.has_reporter = true;
    }
    state.jobs.push_back(std::move(job));
  });
  // A new thread would otherwise wait for this one's time slice to end.
  std::unique_lock lock(held->mutex);
  held->begun.wait(lock, [&] { return held->has_begun; });
}

void Background::NoteRun(int index) {
  Change([&](State& state) { state.last = index; });
}

void Background::Cancel() {
  Change([](State& state) { state.stopped = true; });
}

}  // namespace weft
