#include "job/hub.h"

#include "base/thread.h"
#include "job/blame.h"
#include "job/diagnosis.h"
#include "transport/link.h"

namespace weft {
namespace {

// A process calls the hub as soon as it has joined.
constexpr Duration kAdmissionLimit = 40s;
// How long a process gets to obey when it is told to exit now.
constexpr Duration kExitLimit = 5s;
// Each round polls every socket, so a large job gathers heartbeats for a moment between rounds.
constexpr Duration kPausePerProcess = 10us;

}  // namespace

Hub::Hub(const Topology& topology, Duration timeout)
    : topology_(topology),
      timeout_(std::max(timeout, 2 * kSilentAfter)),
      members_(topology.num_processes()) {
  for (int process = 0; process < topology.num_processes(); ++process) {
    members_[process].admitted = members_[process].left =
        !topology.process(process).absence.empty();
  }
  admitted_ = left_ = topology.num_processes() - topology.num_members();
  thread_ = StartThread("weft-hub", [this] { Run(); });
}

Hub::~Hub() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  waker_->Wake();
  thread_.join();
}

void Hub::Admit(int process, ConnectionPtr connection) {
  std::lock_guard lock(mutex_);
  Member& member = members_.at(process);
  if (std::exchange(member.admitted, true)) return;
  member.stream.emplace(std::move(connection), waker_);
  member.heard = Clock::now();
  for (const Notice& notice : missed_) member.stream->Post(notice);
  if (++admitted_ == topology_.num_processes()) {
    missed_.clear();
    if (!failed_) Announce(notice::Formed{});
  }
  waker_->Wake();
}

bool Hub::WaitUntilAlone(Duration limit) {
  const auto is_gone = [&](const Member& member) {
    return (member.admitted && !member.stream) ||
           (failed_ && Clock::now() - member.heard > kSilentAfter);
  };
  std::unique_lock lock(mutex_);
  return member_gone_.wait_for(
      lock, limit, [&] { return std::all_of(members_.begin() + 1, members_.end(), is_gone); });
}

void Hub::Outlive(Duration limit) {
  if (WaitUntilAlone(limit)) return;
  {
    std::lock_guard lock(mutex_);
    Announce(notice::Closing{.urgent = true});
  }
  waker_->Wake();
  WaitUntilAlone(kExitLimit);
}

void Hub::Run() {
  std::vector<pollfd> fds;
  std::unique_lock lock(mutex_);
  for (Time next_beat = Clock::now();;) {
    fds.clear();
    for (const Member& member : members_) {
      fds.push_back(member.stream ? member.stream->Watch() : pollfd{-1, 0, 0});
    }
    fds.push_back({waker_->fd(), POLLIN, 0});
    lock.unlock();
    std::this_thread::sleep_for(kPausePerProcess * members_.size());
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(next_beat - Clock::now());
    poll(fds.data(), fds.size(), std::max<int>(wait.count(), 0));
    waker_->Clear();
    lock.lock();
    const bool due = Clock::now() >= next_beat;
    for (size_t process = 0; process < members_.size(); ++process) {
      const std::optional<NoticeStream>& stream = members_[process].stream;
      const bool has_news = fds[process].revents != 0 || (stream && stream->has_news());
      if (has_news || due || stopping_) Serve(process, due);
    }
    if (stopping_) {
      for (size_t process = 0; process < members_.size(); ++process) Serve(process, false);
      return;
    }
    if (due) {
      Beat();
      member_gone_.notify_all();
      next_beat = Clock::now() + kBeatInterval;
    }
  }
}

void Hub::Serve(int process, bool check_health) {
  Member& member = members_[process];
  if (!member.stream) return;
  try {
    while (std::optional<Notice> notice = member.stream->Next())
      Handle(process, *std::move(notice));
    member.stream->Flush();
    if (check_health) member.stream->CheckHealth();
  } catch (...) {
    const LinkError error = NoticeStream::WhyEnded(member.heard);
    const std::string cause = DescribeLoss(topology_, process, error);
    if (IsNetworksFault(error) && !member.left) Fail({Code::kUnavailable, cause});
    member.stream->TryToFlush();
    member.stream.reset();
    member.stalls.clear();
    Lose(process, Code::kUnavailable, cause);
    member_gone_.notify_all();
  }
}

void Hub::Handle(int process, Notice notice) {
  Member& member = members_[process];
  member.heard = Clock::now();
  if (auto* beat = std::get_if<notice::Beat>(&notice)) {
    const auto known = [&](int device) { return topology_.has_device(device); };
    for (const Stall& stall : beat->stalls) {
      if (!known(stall.device) || !std::ranges::all_of(stall.peers, known)) {
        throw LinkError(LinkError::Kind::kProtocol, "named a device that is not in the job");
      }
    }
    member.stalls = std::move(beat->stalls);
  } else if (auto* failure = std::get_if<notice::Failure>(&notice)) {
    Fail(std::move(*failure));
  } else if (std::holds_alternative<notice::Abort>(notice)) {
    Announce(notice);
  } else if (std::holds_alternative<notice::Closing>(notice)) {
    if (!std::exchange(closing_, true)) Announce(notice::Closing{});
  } else if (auto* lost = std::get_if<notice::Lost>(&notice)) {
    if (lost->process < 0 || lost->process >= topology_.num_processes()) {
      throw LinkError(LinkError::Kind::kProtocol, "named a process that is not in the job");
    }
    Lose(lost->process, Code::kUnavailable, std::move(lost->cause));
  } else if (auto* left = std::get_if<notice::Left>(&notice); left && !member.left) {
    all_explicitly_ = all_explicitly_ && left->explicitly;
    Announce(notice::Left{process, left->explicitly});
    CountOut(member);
  }
}

void Hub::Lose(int process, Code code, std::string cause) {
  if (members_[process].left) return;
  if (!topology_.recoverable()) return Fail({code, std::move(cause)});
  Announce(notice::Lost{process, std::move(cause)});
  CountOut(members_[process]);
}

void Hub::CountOut(Member& member) {
  member.left = true;
  if (++left_ == topology_.num_processes() && !failed_) Announce(notice::AllLeft{all_explicitly_});
}

void Hub::Beat() {
  const Time now = Clock::now();
  Stalls stalls;
  std::vector<bool> silent;
  // A longer gap means that this process was itself suspended, which is no fault of the others.
  const bool suspended = now - std::exchange(last_beat_, now) > kSilentAfter;
  for (Member& member : members_) {
    if (suspended) member.heard = now;
    if (!member.admitted && now - member.heard > kAdmissionLimit) {
      Lose(silent.size(), Code::kUnavailable,
           Cat(topology_.DescribeProcess(silent.size()), " joined the job but never connected to ",
               topology_.DescribeProcess(topology_.hub()), ". See its log."));
    }
    if (left_ > 0 && member.stream && now - member.heard > timeout_) {
      Lose(silent.size(), Code::kDeadlineExceeded, DescribeSilence(topology_, silent.size()));
    }
    silent.push_back(now - member.heard > kSilentAfter);
    if (silent.back()) continue;
    for (const Stall& stall : member.stalls) stalls[stall.device] = &stall;
  }
  if (std::optional<std::string> cause = FindDeadlock(stalls, topology_)) {
    Fail({Code::kFailedPrecondition, *std::move(cause)});
  }
  std::vector<Participant> waits;
  for (const auto& [device, stall] : stalls) {
    waits.push_back({device, stall->tag.collective(), stall->peers});
  }
  const auto is_silent = [&](int device) -> bool { return silent[topology_.owner(device)]; };
  const Chains chains = AssignBlame(waits, [&](int device) {
    return is_silent(device) ? ProcessState::kSilent : ProcessState::kRunning;
  });
  for (Member& member : members_) {
    if (!member.stream || member.stream->has_output()) continue;
    notice::Verdict verdict;
    for (const Stall& stall : member.stalls) {
      const auto found = chains.culprits.find(stall.device);
      if (found == chains.culprits.end()) continue;
      verdict.blames.push_back({stall.device, found->second, is_silent(found->second)});
    }
    member.stream->Post(verdict);
  }
}

void Hub::Announce(const Notice& notice) {
  if (admitted_ < topology_.num_processes()) missed_.push_back(notice);
  for (Member& member : members_) {
    if (member.stream) member.stream->Post(notice);
  }
}

void Hub::Fail(notice::Failure failure) {
  if (!std::exchange(failed_, true)) Announce(std::move(failure));
}

}  // namespace weft
