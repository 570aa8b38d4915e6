#include "job/watchdog.h"

#include "base/log.h"
#include "collectives/label.h"
#include "job/diagnosis.h"

namespace weft {
namespace {

constexpr Duration kReportInterval = 100ms;
constexpr Duration kWarningInterval = 30s;
// How long the hub's account of an event may take to come after the event shows on a link.
constexpr Duration kNewsDelay = 1s;
// What a process sent before it left may still be on its way for this long.
constexpr Duration kLastWords = 3s;
// A device that can't tell whose fault its wait is leaves this long for one that can to speak
// first.
constexpr Duration kBetterAccount = 1800ms;
constexpr size_t kPeersReported = 16;

thread_local DeadlineCheck wait_check;

}  // namespace

WaitCheck::WaitCheck(DeadlineCheck check) { wait_check = std::move(check); }
WaitCheck::~WaitCheck() { wait_check = nullptr; }

Watchdog::Watchdog(Membership& membership, LaunchOrder& order, const Topology& topology, int device,
                   int lane, Duration timeout)
    : membership_(membership),
      order_(order),
      topology_(topology),
      device_(device),
      lane_(lane),
      reports_(lane == 0),
      // Any sooner, and a frozen process couldn't yet be told from one that waits for it.
      timeout_(std::max<Duration>(timeout, kSilentAfter + 3 * kBeatInterval)) {}

void Watchdog::CheckNews() {
  const std::pair now(activity.tag.launch, membership_.news());
  if (now.second == 0 || now == checked_) return;
  // The launch's own cause comes first, since the job may have failed only because of it.
  if (std::optional<std::string> cause = membership_.WhyAborted(activity.tag.launch)) {
    Raise(Error(Code::kAborted, *cause));
  }
  if (std::optional<Error> failure = membership_.WhyBroken(*activity.clique)) Raise(*failure);
  checked_ = now;
}

void Watchdog::CheckFatal(int peer) {
  if (topology_.recoverable() && topology_.is_local(peer)) return;
  if (std::optional<Error> why = membership_.WhyUnreachable(topology_.owner(peer))) throw *why;
}

bool Watchdog::IsStale(LaunchId launch) {
  return order_.HasFailedSince(device_, lane_, launch) || membership_.IsBroken(launch.clique);
}

void Watchdog::Report(const Error& error) {
  // Python may never get to raise it. After the job's failure every launch says the same. In a job
  // that goes on, the block raises it.
  if (topology_.num_processes() > 1 && !reported_failure_) {
    Log(topology_.recoverable() ? LogLevel::kInfo : LogLevel::kError, error.what());
  }
  reported_failure_ = membership_.failure().has_value();
}

void Watchdog::Waiting(const std::vector<int>& peers) {
  const Time now = Clock::now();
  if (!std::exchange(waiting_, true)) {
    last_ = now;
    waited_ = deserted_ = {};
    next_report_ = kReportInterval;
    next_warning_ = kWarningInterval;
  }
  // A longer gap means that this process was itself suspended, which is no fault of its peers.
  const Duration step = std::min<Duration>(now - std::exchange(last_, now), 1s);
  waited_ += step;
  if (waited_ < next_report_) return;
  const Duration since_report = waited_ - next_report_ + kReportInterval;
  next_report_ = waited_ + kReportInterval;
  if (wait_check) wait_check();

  Stall stall{device_, 0, activity.tag, *activity.label, peers, {}};
  stall.waited_ms = std::min<int64_t>(waited_ / 1ms, INT32_MAX);
  stall.peers.resize(std::min(peers.size(), kPeersReported));
  for (const auto& [clique, number] : activity.started) stall.started.push_back({clique, number});
  if (reports_) membership_.SetStall(stall);
  {
    std::lock_guard lock(mutex_);
    stall_ = std::move(stall);
  }

  const auto gone = std::ranges::find_if(peers, [&](int peer) {
    return !topology_.is_local(peer) && membership_.HasLeft(topology_.owner(peer));
  });
  if (gone != peers.end() && (deserted_ += since_report) > kLastWords) {
    Deserted(topology_.owner(*gone));
  }
  if (waited_ >= timeout_ && (FindBlame() || waited_ >= timeout_ + kBetterAccount)) {
    Fail(Error(Code::kDeadlineExceeded, "no progress for ", WholeSeconds(waited_),
               " s: ", Culprit(peers), " If that is expected, raise WEFT_TIMEOUT."));
  }
  if (waited_ >= next_warning_) {
    next_warning_ += kWarningInterval;
    Log(LogLevel::kWarning,
        About(*activity.label,
              Cat("has waited ", WholeSeconds(waited_), " s: ", Culprit(peers),
                  " It gives up after ", WholeSeconds(timeout_), " s (WEFT_TIMEOUT).")));
  }
}

void Watchdog::EndWait() {
  waiting_ = false;
  if (next_report_ == kReportInterval) return;
  if (reports_) membership_.ClearStall(device_);
  std::lock_guard lock(mutex_);
  last_stall_ = std::exchange(stall_, {});
}

std::optional<Blame> Watchdog::FindBlame() const {
  if (!membership_.HubIsSilent()) return reports_ ? membership_.BlameFor(device_) : std::nullopt;
  const int first = activity.clique->devices.front();
  if (topology_.owner(first) != topology_.hub()) return std::nullopt;
  return Blame{device_, first, true};
}

std::string Watchdog::Culprit(const std::vector<int>& peers) const {
  const std::optional<Blame> blame = FindBlame();
  if (!blame) {
    return Cat("nothing is coming through from ", topology_.DescribeDevice(peers[0]), ".");
  }
  if (blame->silent) return DescribeSilence(topology_, topology_.owner(blame->culprit));
  return Cat(topology_.DescribeDevice(blame->culprit),
             " is alive but has not reached this collective.");
}

void Watchdog::AwaitNews(Duration limit, const std::function<bool()>& enough) {
  for (const Time end = Clock::now() + limit; CheckNews(), !enough() && Clock::now() < end;) {
    std::this_thread::sleep_for(2ms);
  }
}

void Watchdog::Lost(int peer, const LinkError& error) {
  const int process = topology_.owner(peer);
  if (error.kind() == LinkError::Kind::kCut) {
    // The link has tried for long enough that the hub would have told of a death, or of silence.
    CheckNews();
    const std::optional<Blame> blame = FindBlame();
    const bool is_silent = blame && blame->silent && topology_.owner(blame->culprit) == process;
    if (is_silent || !membership_.HearsHub() || membership_.HasLeft(process)) {
      Lost(peer, LinkError::Vanished());
    }
  }
  if (IsNetworksFault(error)) {
    Fail(Error(IsDamage(error) ? Code::kDataLoss : Code::kUnavailable,
               DescribeLoss(topology_, device_, peer, error)));
  }
  // The peer may have gone only because another did. The hub knows who was first.
  AwaitNews(kNewsDelay, [&] { return membership_.HasLeft(process); });
  if (membership_.HasLeft(process)) Deserted(process);
  if (topology_.recoverable()) {
    const std::string cause = DescribeLoss(topology_, process, error);
    membership_.Lose(process, cause);
    CheckNews();
    Raise(Error(Code::kUnavailable, cause));
  }
  // With no hub to pass its reason on, a peer that gave up on process 0 looks like one that
  // crashed.
  if (process != 0 && membership_.HubIsSilent())
    Fail(Error(Code::kUnavailable, DescribeSilence(topology_, 0)));
  Fail(Error(Code::kUnavailable, DescribeLoss(topology_, process, error)));
}

void Watchdog::Disagree(int peer, const Tag& tag, const std::string& label) {
  // A peer that is in a later launch may have failed in this one, with the notice on its way.
  if (tag.launch != activity.tag.launch) AwaitNews(2 * kNewsDelay, [] { return false; });
  Fail(Error(Code::kFailedPrecondition, DescribeDisagreement(topology_, device_, activity.tag,
                                                             *activity.label, peer, tag, label)));
}

void Watchdog::Deserted(int process) {
  const Error cause(Code::kAborted, topology_.DescribeProcess(process),
                    topology_.recoverable() ? " has finished, or gone on to another block,"
                                            : " finished its program",
                    " without taking part. Every process must run the same programs in the same "
                    "order.");
  membership_.Abort(activity.tag.launch, cause.what());
  Raise(cause);
}

void Watchdog::Fail(const Error& cause) {
  membership_.Fail(cause);
  Raise(*membership_.failure());
}

void Watchdog::Raise(const Error& cause) {
  membership_.NoteError();
  throw cause;
}

Stall Watchdog::Snapshot(bool or_last) const {
  std::lock_guard lock(mutex_);
  return or_last && stall_.peers.empty() ? last_stall_ : stall_;
}

}  // namespace weft
