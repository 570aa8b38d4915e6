#include "collectives/accounts.h"

namespace weft {
namespace {

// Recent figures cover this long, or more if collectives are so rare that it has few marks.
constexpr Duration kRecent = 15s;
constexpr Duration kMarkInterval = 1s;
constexpr size_t kFewestMarks = 5;

// Two hosts' clocks are taken to drift apart by at most one part in 4,096.
constexpr int kDriftShift = 12;
// About a minute. A frame that seems to have taken longer has shown the least lag to be wrong.
constexpr uint32_t kMostDelay = 1 << 26;

void Describe(const Tally& tally, const Tally& earlier, PeerTimes& times) {
  times.waited_us = (tally.waited - earlier.waited) / 1us;
  times.moving_us = (tally.moving - earlier.moving) / 1us;
  times.blocked_us = (tally.blocked - earlier.blocked) / 1us;
}

}  // namespace

// Ticks wrap round, so a lag that is less than the least comes out as a very long delay.
Duration Account::Delay(uint32_t ready, Time now) {
  const uint32_t lag = Accounts::Ticks(now) - ready;
  const uint32_t drift = ((now - lag_set_) / 1ns) >> (Accounts::kTickShift + kDriftShift);
  const uint32_t delay = lag - least_lag_ - drift;
  if (delay <= kMostDelay && lag_set_ != Time())
    return (int64_t{delay} << Accounts::kTickShift) * 1ns;
  least_lag_ = lag;
  lag_set_ = now;
  return {};
}

Tally Account::Total() const {
  Tally total = total_;
  total.moving += Duration(quick_time_.load(std::memory_order_relaxed));
  total.bytes += quick_bytes_.load(std::memory_order_relaxed);
  total.collectives += quick_frames_.load(std::memory_order_relaxed);
  return total;
}

void Accounts::Touch(Account& account) {
  if (std::exchange(account.pending_.collectives, 1) != 0) return;
  touched_.push_back(&account);
  account.is_timed_ = false;
}

void Accounts::Charge(Account& account, const Stamp* stamp, size_t bytes, Time now) {
  Touch(account);
  Tally& tally = account.pending_;
  if (stamp != nullptr) {
    const Time ready = stamp->is_on_arrival ? now : now - account.Delay(stamp->ready, now);
    account.timed_until_ = std::max(account.timed_until_, ready);
    if (std::exchange(account.was_empty_, false)) {
      account.is_timed_ = true;
      if (ready > charged_until_) {
        waited_ += ready - charged_until_;
        tally.waited += ready - std::exchange(charged_until_, ready);
        last_ = stamp->last;
      }
    }
  }
  tally.moving += now - std::exchange(charged_until_, now);
  tally.bytes += bytes;
  if (!account.is_timed_) return;
  tally.transit += now - std::exchange(account.timed_until_, now);
  tally.timed_bytes += bytes;
}

void Accounts::Unblocked(Account& account, int peer, std::optional<Time> now) {
  account.was_full_ = false;
  if (!now) return;
  Touch(account);
  waited_ += *now - charged_until_;
  account.pending_.blocked += *now - std::exchange(charged_until_, *now);
  // A peer that has sent something had arrived, and is only busy.
  if (account.pending_.bytes == 0) last_ = peer;
}

void Accounts::Settle() {
  for (Account* account : touched_) {
    const Tally pending = std::exchange(account->pending_, {});
    Tally& total = account->total_;
    total.waited += pending.waited;
    total.moving += pending.moving;
    total.blocked += pending.blocked;
    total.bytes += pending.bytes;
    total.timed_bytes += pending.timed_bytes;
    total.transit += pending.transit;
    ++total.collectives;
  }
  touched_.clear();
  longest_wait_ = std::max(longest_wait_, waited_);
  if (ended_ >= next_mark_) AddMark();
}

void Accounts::Abandon() {
  for (Account* account : touched_) account->pending_ = {};
  touched_.clear();
}

// The first is at the end of the first collective, so how the processes started is never recent.
void Accounts::AddMark() {
  if (!marks_.empty()) marks_.back().longest_wait = longest_wait_;
  longest_wait_ = {};
  next_mark_ = ended_ + kMarkInterval;
  Mark& mark = marks_.emplace_back(Mark{ended_, collectives_, arrived_last_});
  for (const auto& [peer, account] : accounts_) mark.peers.emplace_back(peer, account.Total());
  while (marks_.size() > kFewestMarks && ended_ - marks_[1].time >= kRecent) marks_.pop_front();
}

void Accounts::Report(EngineStatus& status, Time now) const {
  for (LinkStatus& link : status.links) Describe(accounts_.at(link.peer).Total(), {}, link.times);
  status.collective_count = collectives_;
  status.arrived_last = arrived_last_;
  if (marks_.empty()) return;
  const Mark& first = marks_.front();
  Duration longest = longest_wait_;
  for (const Mark& mark : marks_) longest = std::max(longest, mark.longest_wait);
  status.recent = {.duration_us = (ended_ - first.time) / 1us,
                   .age_us = (now - ended_) / 1us,
                   .collective_count = collectives_ - first.collectives,
                   .arrived_last = arrived_last_ - first.arrived_last,
                   .longest_wait_us = longest / 1us};
  auto known = first.peers.begin();
  for (const auto& [peer, account] : accounts_) {
    const bool is_known = known != first.peers.end() && known->first == peer;
    const Tally earlier = is_known ? known++->second : Tally();
    const Tally total = account.Total();
    if (total.collectives == earlier.collectives) continue;
    RecentLink& link = status.recent.links.emplace_back(RecentLink{
        peer, total.collectives - earlier.collectives, total.bytes - earlier.bytes,
        total.timed_bytes - earlier.timed_bytes, (total.transit - earlier.transit) / 1us});
    Describe(total, earlier, link.times);
  }
}

}  // namespace weft
