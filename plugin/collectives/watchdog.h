// Decides when a device's wait has become an error, and whose fault that is.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "collectives/control/job.h"

namespace weft {

// What a device is doing, as its watchdog needs to see it.
struct Activity {
  const Roster* roster = nullptr;
  Tag tag;
  const std::string* label = nullptr;
  std::map<uint64_t, uint64_t> started;  // The latest launch number on each roster.
};

// The methods that end a wait throw an Error whose text is the cause, having told the job.
class Watchdog {
 public:
  // The hub knows one wait per device, so only one of a device's lanes `reports` to it.
  Watchdog(Job& job, const Topology& topology, const Activity& activity, int device, bool reports,
           Duration timeout);

  // Throws if the job has failed or the launch was aborted.
  void CheckNews();

  // Call after each sleep of a wait for `peers`, and Progress when it is over.
  void Waiting(const std::vector<int>& peers);
  void Progress() {
    if (waiting_) EndWait();
  }

  // The link to `peer` has ended.
  [[noreturn]] void Lost(int peer, const Error& error);
  // `peer` sent a frame that belongs to something else.
  [[noreturn]] void Disagree(int peer, const Tag& tag, const std::string& label);

  // For status reports: whom this device has been waiting for, and how long. Empty if nobody.
  Stall Snapshot() const;

 private:
  void EndWait();
  void AwaitNews(Duration limit, const std::function<bool()>& enough);
  [[noreturn]] void Fail(const Error& cause);
  [[noreturn]] void Deserted(int process);
  [[noreturn]] void Raise(const Error& cause);
  std::optional<Blame> FindBlame() const;
  std::string Culprit(const std::vector<int>& peers) const;

  Job& job_;
  const Topology& topology_;
  const Activity& activity_;
  const int device_;
  const bool reports_;
  const Duration timeout_;

  bool waiting_ = false;
  Time last_;
  Duration waited_{};
  Duration next_report_{};
  Duration next_warning_{};
  Duration deserted_{};

  mutable std::mutex mutex_;
  Stall stall_;
};

}  // namespace weft
