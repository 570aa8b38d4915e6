// What an engine needs of whoever decides that a wait has become an error.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/error.h"
#include "collectives/frame.h"
#include "transport/link.h"

namespace weft {

// What a device is doing.
struct Activity {
  const Clique* clique = nullptr;
  Tag tag;
  const std::string* label = nullptr;
  std::map<uint64_t, uint64_t> started;  // The latest launch number on each clique.
};

// The methods that end a wait throw an Error whose text is the cause.
class Monitor {
 public:
  virtual ~Monitor() = default;

  // Throws if the current launch can't succeed. Quick when there is no news.
  virtual void CheckNews() = 0;
  // Throws only if no later launch with `peer` can succeed either.
  virtual void CheckFatal(int peer) = 0;

  // Called after each sleep of a wait for `peers`. Progress follows when the wait is over.
  virtual void Waiting(const std::vector<int>& peers) = 0;
  void Progress() {
    if (waiting_) EndWait();
  }

  // Whether frames of that launch are left over from a failure here.
  virtual bool IsStale(LaunchId launch) = 0;
  // The link to `peer` has ended.
  [[noreturn]] virtual void Lost(int peer, const LinkError& error) = 0;
  // `peer` sent a frame that belongs to something else.
  [[noreturn]] virtual void Disagree(int peer, const Tag& tag, const std::string& label) = 0;
  // A collective is about to throw this.
  virtual void Report(const Error& error) = 0;

  // The engine keeps it current.
  Activity activity;

 protected:
  virtual void EndWait() = 0;

  bool waiting_ = false;
};

}  // namespace weft
