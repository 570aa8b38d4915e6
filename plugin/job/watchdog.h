// Decides when a device's wait has become an error, and whose fault that is.
#pragma once

#include <string>
#include <vector>

#include "collectives/monitor.h"
#include "job/launch_order.h"
#include "job/membership.h"
#include "transport/socket.h"

namespace weft {

// While one exists, this thread's long waits call `check` ten times a second. It may throw.
class WaitCheck {
 public:
  explicit WaitCheck(DeadlineCheck check);
  ~WaitCheck();
};

// It tells the job of each error before it throws.
class Watchdog final : public Monitor {
 public:
  Watchdog(Membership& membership, LaunchOrder& order, const Topology& topology, int device,
           int lane, Duration timeout);

  void CheckNews() override;
  void CheckFatal(int peer) override;
  void Waiting(const std::vector<int>& peers) override;
  bool IsStale(LaunchId launch) override;
  [[noreturn]] void Lost(int peer, const LinkError& error) override;
  [[noreturn]] void Disagree(int peer, const Tag& tag, const std::string& label) override;
  void Report(const Error& error) override;

  // For status reports: whom this device has been waiting for, and how long. Empty if nobody,
  // unless its last long wait will do.
  Stall Snapshot(bool or_last = false) const;

 private:
  void EndWait() override;
  void AwaitNews(Duration limit, const std::function<bool()>& enough);
  [[noreturn]] void Fail(const Error& cause);
  [[noreturn]] void Deserted(int process);
  [[noreturn]] void Raise(const Error& cause);
  std::optional<Blame> FindBlame() const;
  std::string Culprit(const std::vector<int>& peers) const;

  Membership& membership_;
  LaunchOrder& order_;
  const Topology& topology_;
  const int device_;
  const int lane_;
  const bool reports_;  // The hub knows one wait for each device, so only one lane tells it.
  const Duration timeout_;

  // CheckNews found nothing for this launch in this news.
  std::pair<LaunchId, uint64_t> checked_;
  bool reported_failure_ = false;
  Time last_;
  Duration waited_{};
  Duration next_report_{};
  Duration next_warning_{};
  Duration deserted_{};

  mutable std::mutex mutex_;
  Stall stall_, last_stall_;
};

}  // namespace weft
