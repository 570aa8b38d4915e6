// Where a device's time in collectives goes: waiting for each peer, or moving that peer's bytes.
//
// A frame says when its sender had it ready. Of the time until it has been taken in, what lies
// before that is a wait for the peer, and the rest is the bytes' own. No two clocks need agree: the
// quickest recent frame on a link is taken to have needed no time.
//
// A frame also names the device that its sender thinks arrived last. Whoever had to wait for the
// frame takes that name over, so the device that is left with its own held the others up.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "base/types.h"
#include "collectives/engine_status.h"
#include "collectives/frame.h"

namespace weft {

struct Tally {
  Duration waited{};   // For the peer to have something to send.
  Duration moving{};   // From then until it had been taken in.
  Duration blocked{};  // With nothing to receive, for room to send.
  uint64_t bytes = 0;  // Received.
  uint64_t collectives = 0;
  // Bytes that had come before they were wanted say nothing of a link's speed. These had not, and
  // were on their way for this long, whatever else the device did meanwhile.
  uint64_t timed_bytes = 0;
  Duration transit{};
};

// One device's dealings with one peer.
class Account {
 public:
  // The link had no frame, or no room.
  void NoteEmpty() { was_empty_ = true; }
  void NoteFull() { was_full_ = true; }
  bool was_full() const { return was_full_; }

 private:
  friend class Accounts;

  // How much longer than the quickest a frame has taken.
  Duration Delay(uint32_t ready, Time now);
  Tally Total() const;

  std::atomic<uint64_t> quick_time_{0}, quick_bytes_{0}, quick_frames_{0};
  Tally total_;    // Of all other frames.
  Tally pending_;  // Of the current collective.
  bool was_empty_ = true;
  bool was_full_ = false;
  bool is_timed_ = false;
  Time timed_until_;
  uint32_t least_lag_ = 0;
  Time lag_set_;
};

// Its owner keeps `Of`, `End` and `Report` from running at once. The rest is only for the thread
// that runs collectives.
class Accounts {
 public:
  explicit Accounts(int device) : device_(device) {}

  Account& Of(int peer) { return accounts_[peer]; }

  void Begin(Time now) {
    charged_until_ = now;
    last_ = device_;
    waited_ = {};
  }
  // For the frames that are sent now.
  Stamp stamp() const { return {Ticks(charged_until_), last_}; }
  // For a small frame that goes through memory before Begin.
  Stamp first_stamp() const { return {.last = device_, .is_on_arrival = true}; }
  // `stamp` is null unless these are the first bytes of a frame.
  void Received(Account& account, const Stamp* stamp, size_t bytes, Time now) {
    const Duration took = now - charged_until_;
    if (took > kNoWait || bytes > kFewBytes || stamp == nullptr) {
      return Charge(account, stamp, bytes, now);
    }
    Add(account.quick_time_, took.count());
    Add(account.quick_bytes_, bytes);
    Add(account.quick_frames_, 1);
    account.was_empty_ = false;
    charged_until_ = now;
  }
  // A link that was full has taken more. With no `now`, the time is left to a receive.
  void Unblocked(Account& account, int peer, std::optional<Time> now);
  void End(Time now) {
    ++collectives_;
    arrived_last_ += last_ == device_;
    ended_ = now;
    if (!touched_.empty() || now >= next_mark_) Settle();
  }
  // For one that has failed, in place of End. It is not counted.
  void Abandon();

  // How long the current collective has waited for its peers.
  Duration waited() const { return waited_; }
  Time charged_until() const { return charged_until_; }

  // Adds to a status that has its links.
  void Report(EngineStatus& status, Time now) const;

 private:
  // The totals at the end of some collective.
  struct Mark {
    Time time;
    uint64_t collectives = 0;
    uint64_t arrived_last = 0;
    Duration longest_wait{};  // From here to the next mark.
    std::vector<std::pair<int, Tally>> peers;
  };

  static constexpr int kTickShift = 10;  // A tick is about a microsecond.
  static uint32_t Ticks(Time time) { return (time.time_since_epoch() / 1ns) >> kTickShift; }
  friend class Account;

  // A small frame that is in this soon was not waited for. The quickest collectives take a quarter
  // of a microsecond, so theirs are only added up.
  static constexpr Duration kNoWait = 2us;
  static constexpr size_t kFewBytes = 1024;

  // Only one thread writes a counter, so it needs no locked instruction.
  static void Add(std::atomic<uint64_t>& counter, uint64_t more) {
    counter.store(counter.load(std::memory_order_relaxed) + more, std::memory_order_relaxed);
  }

  void Charge(Account& account, const Stamp* stamp, size_t bytes, Time now);
  void Touch(Account& account);
  void Settle();
  void AddMark();

  const int16_t device_;
  int16_t last_ = 0;
  Time charged_until_;
  Duration waited_{};
  std::vector<Account*> touched_;

  std::map<int, Account> accounts_;
  uint64_t collectives_ = 0;
  uint64_t arrived_last_ = 0;
  Time ended_;
  Time next_mark_;
  Duration longest_wait_{};  // Since the last mark.
  std::deque<Mark> marks_;
};

}  // namespace weft
