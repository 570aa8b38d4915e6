#include "job/membership.h"

#include "base/log.h"
#include "base/thread.h"
#include "job/diagnosis.h"
#include "transport/link.h"

namespace weft {
namespace {

// A peer can be ahead of this process by no more launches than its queue holds.
constexpr size_t kAbortsKept = 4096;
// A job that fails this soon after one of its launches did has failed for that reason.
constexpr Duration kConsequence = 10s;

}  // namespace

Membership::Membership(const Topology& topology, std::function<void()> wake)
    : topology_(topology), wake_(std::move(wake)) {
  for (int process = 0; process < topology.num_processes(); ++process) {
    const std::string& absence = topology.process(process).absence;
    if (!absence.empty()) lost_[process] = absence;
  }
  news_ = lost_.size();
}

void Membership::Disconnect() {
  Flush();
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  waker_->Wake();
  if (thread_.joinable()) thread_.join();
}

void Membership::Connect(ConnectionPtr connection) {
  std::lock_guard lock(mutex_);
  hub_.emplace(std::move(connection), waker_);
  for (const auto& [process, cause] : lost_) {
    if (topology_.process(process).absence.empty()) hub_->Post(notice::Lost{process, cause});
  }
  heard_ = Clock::now();
  thread_ = StartThread("weft-control", [this] { Run(); });
}

void Membership::Fail(const Error& cause) { Publish(notice::Failure{cause.code(), cause.what()}); }

void Membership::Abort(LaunchId launch, const std::string& cause) {
  Publish(notice::Abort{launch, cause});
}

void Membership::Lose(int process, const std::string& cause) {
  Publish(notice::Lost{process, cause});
}

void Membership::Learn(const Notice& notice) {
  std::lock_guard lock(mutex_);
  Apply(notice, false);
}

void Membership::Leave(bool explicitly) { Publish(notice::Left{topology_.self(), explicitly}); }

void Membership::Close() { Publish(notice::Closing{}); }

void Membership::Publish(const Notice& notice) {
  std::lock_guard lock(mutex_);
  if (hub_ && (!failure_ || std::holds_alternative<notice::Closing>(notice))) {
    hub_->Post(notice);
    waker_->Wake();
  }
  Apply(notice, false);
}

void Membership::Apply(const Notice& notice, bool from_hub) {
  if (const auto* verdict = std::get_if<notice::Verdict>(&notice)) {
    blames_ = verdict->blames;
    return;
  }
  if (const auto* failure = std::get_if<notice::Failure>(&notice)) {
    if (failure_) return;
    failure_.emplace(failure->code, failure->cause);
    if (ending_ == Ending::kRunning) ending_ = Ending::kFailed;
    if (from_hub && !topology_.recoverable())
      Log(LogLevel::kError, "the job has failed: ", failure->cause);
  } else if (const auto* abort = std::get_if<notice::Abort>(&notice)) {
    if (!aborted_.try_emplace(abort->launch, abort->cause).second) return;
    aborted_order_.push_back(abort->launch);
    if (aborted_order_.size() > kAbortsKept) {
      aborted_.erase(aborted_order_.front());
      aborted_order_.pop_front();
    }
  } else if (const auto* lost = std::get_if<notice::Lost>(&notice)) {
    if (!lost_.try_emplace(lost->process, lost->cause).second) return;
  } else if (const auto* left = std::get_if<notice::Left>(&notice)) {
    left_.insert(left->process);
  } else if (const auto* all = std::get_if<notice::AllLeft>(&notice)) {
    ending_ = all->explicitly ? Ending::kAllLeftExplicitly : Ending::kAllLeft;
  } else if (std::holds_alternative<notice::Formed>(notice)) {
    formed_ = true;
  } else if (const auto* closing = std::get_if<notice::Closing>(&notice)) {
    closing_ = std::max(closing_, closing->urgent ? Closing::kUrgent : Closing::kAsked);
  }
  news_.fetch_add(1, std::memory_order_release);
  changed_.notify_all();
  wake_();
}

void Membership::Run() {
  std::unique_lock lock(mutex_);
  try {
    for (Time next_beat = Clock::now(); !stopping_;) {
      while (const std::optional<Notice> notice = hub_->Next()) {
        heard_ = Clock::now();
        Apply(*notice, true);
      }
      WarnOfClosing();
      if (Clock::now() >= next_beat) {
        next_beat = Clock::now() + kBeatInterval;
        hub_->CheckHealth();
        notice::Beat beat;
        for (const auto& [device, stall] : stalls_) beat.stalls.push_back(stall);
        if (!hub_->has_output()) hub_->Post(beat);
      }
      hub_->Flush();
      changed_.notify_all();
      pollfd fds[] = {hub_->Watch(), {waker_->fd(), POLLIN, 0}};
      lock.unlock();
      const auto wait = std::chrono::ceil<std::chrono::milliseconds>(next_beat - Clock::now());
      poll(fds, 2, std::max<int>(wait.count(), 0));
      if (fds[1].revents != 0) waker_->Clear();
      lock.lock();
    }
  } catch (...) {
    const int hub = topology_.hub();
    const LinkError error = NoticeStream::WhyEnded(heard_);
    const std::string cause = DescribeLoss(topology_, hub, error);
    if (IsNetworksFault(error)) {
      const notice::Failure failure{Code::kUnavailable, cause};
      hub_->Post(failure);
      hub_->TryToFlush();
      Apply(failure, true);
    } else if (!left_.contains(hub)) {
      Apply(topology_.recoverable() ? Notice(notice::Lost{hub, cause})
                                    : notice::Failure{Code::kUnavailable, cause},
            true);
    }
  }
  hub_.reset();
  changed_.notify_all();
}

// JAX aborts this process the moment that process 0 dies, before a second call could tell a death
// from a reset.
void Membership::WarnOfClosing() {
  const std::optional<LinkError> fault = hub_->fault();
  const bool is_closed = fault && fault->kind() == LinkError::Kind::kClosed;
  if (!std::exchange(was_closed_, is_closed) && is_closed && !topology_.recoverable() &&
      !failure_ && !left_.contains(topology_.hub())) {
    Log(LogLevel::kError, topology_.DescribeProcess(topology_.hub()),
        " closed its connection, or the network did. If JAX now aborts this process, see the log "
        "of that one.");
  }
}

std::optional<Error> Membership::failure() const {
  std::lock_guard lock(mutex_);
  return failure_;
}

std::optional<std::string> Membership::WhyAborted(LaunchId launch) const {
  std::lock_guard lock(mutex_);
  const auto found = aborted_.find(launch);
  return found == aborted_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Error> Membership::WhyUnreachable(int process) const {
  std::lock_guard lock(mutex_);
  const auto found = lost_.find(process);
  return found == lost_.end() ? failure_ : Error(Code::kUnavailable, found->second);
}

std::optional<Error> Membership::WhyBroken(const Clique& clique) {
  std::lock_guard lock(mutex_);
  const std::vector<int>& devices = clique.devices;
  // The devices of one process need nobody else.
  if (topology_.recoverable() && topology_.is_local(devices.front()) &&
      topology_.is_local(devices.back())) {
    return std::nullopt;
  }
  for (const auto& [process, cause] : lost_) {
    if (process < 0 || process >= topology_.num_processes()) continue;
    const auto found = std::ranges::lower_bound(devices, topology_.first_device(process));
    if (found == devices.end() || topology_.owner(*found) != process) continue;
    broken_.insert(clique.id);
    return Error(Code::kUnavailable, cause);
  }
  return failure_;
}

bool Membership::IsBroken(uint64_t clique) const {
  std::lock_guard lock(mutex_);
  return broken_.contains(clique);
}

bool Membership::HasLeft(int process) const {
  std::lock_guard lock(mutex_);
  return left_.contains(process);
}

int Membership::CountMembers() const {
  std::lock_guard lock(mutex_);
  const auto only_left =
      std::ranges::count_if(left_, [&](int each) { return !lost_.contains(each); });
  return topology_.num_processes() - lost_.size() - only_left;
}

void Membership::SetStall(Stall stall) {
  std::lock_guard lock(mutex_);
  stalls_.insert_or_assign(stall.device, std::move(stall));
}

void Membership::ClearStall(int device) {
  std::lock_guard lock(mutex_);
  stalls_.erase(device);
}

std::optional<Blame> Membership::BlameFor(int device) const {
  std::lock_guard lock(mutex_);
  for (const Blame& blame : blames_) {
    if (blame.device == device && topology_.has_device(blame.culprit)) return blame;
  }
  return std::nullopt;
}

bool Membership::HubIsSilent() const {
  std::lock_guard lock(mutex_);
  return hub_ && Clock::now() - heard_ > kSilentAfter;
}

bool Membership::HearsHub() const {
  std::lock_guard lock(mutex_);
  return hub_ && Clock::now() - heard_ <= kSilentAfter;
}

void Membership::NoteError() {
  std::lock_guard lock(mutex_);
  knows_until_ = failure_ ? Time::max() : Clock::now() + kConsequence;
}

bool Membership::ProgramKnows() const {
  std::lock_guard lock(mutex_);
  return Clock::now() < knows_until_;
}

bool Membership::WaitUntilFormed(Duration limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [&] { return formed_ || failure_; });
  if (!formed_ && failure_) throw *failure_;
  return formed_;
}

Membership::Ending Membership::WaitForEnding(Duration limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [&] { return ending_ != Ending::kRunning || !hub_; });
  return ending_ == Ending::kRunning && !hub_ ? Ending::kAllLeft : ending_;
}

Membership::Closing Membership::WaitForClosing(Closing least, Duration limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [&] { return closing_ >= least || !hub_; });
  return closing_;
}

void Membership::Flush() {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, 1s, [&] { return !hub_ || !hub_->has_output(); });
}

}  // namespace weft
