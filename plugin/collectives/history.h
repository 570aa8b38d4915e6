// Records of collectives: a device's latest few, always, and all of them while a profiler runs.
#pragma once

#include <array>
#include <mutex>
#include <string>
#include <vector>

#include "base/types.h"
#include "collectives/operation.h"

namespace weft {

struct Record {
  enum class State { kRunning, kDone, kFailed };

  int device = 0;
  Tag tag;
  std::string label;
  Time start;
  Time end;
  unsigned transports = 0;  // A bit for each Transport that it used.
  State state = State::kRunning;

  // "shm+tcp", or "none" for a group of one.
  std::string TransportNames() const;
};

class History {
 public:
  void Begin(int device, const Tag& tag, const std::string& label);
  void End(Record::State state, unsigned transports);

  // Oldest first. Any thread may call it.
  std::vector<Record> Latest() const;

 private:
  mutable std::mutex mutex_;
  std::array<Record, 16> records_;
  uint64_t count_ = 0;
};

// A trace keeps the first kMaxTraceRecords collectives that end, on any device, while it is on.
inline constexpr size_t kMaxTraceRecords = 1 << 20;
void StartTrace();
std::vector<Record> StopTrace();

}  // namespace weft
