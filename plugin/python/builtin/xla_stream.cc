#include "python/builtin/xla_stream.h"

namespace weft::python {
namespace {

constexpr Duration kWatchInterval = 10ms;
// A loop drops a result within this many launches, if it does so while they are queued.
constexpr size_t kRecentLaunches = 8;

}  // namespace

bool XlaStream::HasFinished(const Launch& launch) const {
  return launch.probe && !jaxlib_.IsDeleted(launch.probe) && jaxlib_.IsReady(launch.probe);
}

EventPtr XlaStream::Add(Launch launch) {
  if (!launch.done && idle() && HasFinished(launch)) {
    const std::optional<Error> error = jaxlib_.Await(launch.token);
    return error ? Event::Failed(*error) : Event::Succeeded();
  }
  if (!launch.done) {
    launch.done = std::make_shared<Event>([alarm = alarm_] {
      std::lock_guard lock(alarm->mutex);
      alarm->ringing = true;
      alarm->rung.notify_one();
    });
  }
  const EventPtr done = launch.done;
  // With no result to wait for, JAX waits in a way that weft doesn't hear of.
  if (!launch.probe) done->Hurry();
  launches_.push_back(std::make_shared<Launch>(std::move(launch)));
  if (!std::exchange(watched_, true)) watcher_.Submit([this] { Attempt([this] { Watch(); }); });
  DropUnusedProbes();
  return done;
}

void XlaStream::DropUnusedProbes() {
  std::vector<nb::object> unused;  // Destroying one lets go of the GIL.
  for (size_t back = 2; back <= std::min(launches_.size(), kRecentLaunches); ++back) {
    nb::object& probe = launches_[launches_.size() - back]->probe;
    if (probe && Py_REFCNT(probe.ptr()) == 1) unused.push_back(std::move(probe));
  }
}

void XlaStream::CatchUp() {
  // Only a launch that succeeded is sure to have waited for those before it.
  uint64_t finished = ended_;
  for (size_t i = 0; i < launches_.size(); ++i) {
    const Launch& launch = *launches_[i];
    if (launch.done->succeeded()) finished = ended_ + i;
    if (!launch.probe || jaxlib_.IsDeleted(launch.probe)) continue;
    if (!jaxlib_.IsReady(launch.probe)) break;
    if (launch.done->succeeded() || finished == ended_ + i) {
      finished = ended_ + i + 1;
      continue;
    }
    const std::shared_ptr<Launch> held = launches_[i];
    const uint64_t before = ended_;
    held->done->Set(jaxlib_.Await(held->token));
    if (ended_ != before) break;
    if (held->done->succeeded()) finished = ended_ + i + 1;
  }
  while (ended_ < finished) EndFirst(true);
}

bool XlaStream::EndFirst(bool known_finished) {
  const std::shared_ptr<Launch> launch = launches_.front();
  if (!known_finished || !launch->done->ready()) launch->done->Set(jaxlib_.Await(launch->token));
  if (!launches_.empty() && launches_.front() == launch) {
    launches_.pop_front();
    ++ended_;
  }
  return launch->done->succeeded();
}

void XlaStream::Watch() {
  const Gil gil;
  while (!idle()) {
    bool hurry;
    {
      const nb::gil_scoped_release released;
      std::unique_lock lock(alarm_->mutex);
      alarm_->rung.wait_for(lock, kWatchInterval, [&] { return alarm_->ringing; });
      hurry = std::exchange(alarm_->ringing, false);
    }
    const uint64_t last = ended_ + launches_.size();
    if (!hurry) CatchUp();
    // Launches tend to fail in a row, and the other processes are waiting to hear.
    while (ended_ < last && (!EndFirst(false) || hurry)) continue;
  }
  watched_ = false;
}

}  // namespace weft::python
