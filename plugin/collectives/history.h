// Records of collectives: a device's latest few, always, and all of them while a profiler runs.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "base/types.h"
#include "collectives/engine_status.h"
#include "collectives/operation.h"

namespace weft {

struct UnlabelledRecord {
  enum class State { kRunning, kDone, kFailed };

  int device = 0;
  Tag tag;
  Time start;
  Time end;
  Duration waited{};
  unsigned transports = 0;  // A bit for each Transport that it used.
  State state = State::kRunning;

  // "shm+tcp", or "none" for a group of one.
  std::string TransportNames() const;
};

struct Record : UnlabelledRecord {
  std::string label;
};

// It has no pointers, so another process can read what a dead one has left in it.
class History {
 public:
  void Begin(int device, const Tag& tag, const std::string& label, Time now);
  void End(Record::State state, unsigned transports, Duration waited, Time now);

  bool ends_in_failure() const { return count_ > 0 && latest().state == Record::State::kFailed; }

  // Sets the status's `collectives`, `current` and `failed`.
  void Report(EngineStatus& status, Time now) const;

 private:
  struct Slot : UnlabelledRecord {
    uint16_t label_size = 0;
    std::array<char, kMaxLabel> label;

    std::string Label() const { return {label.data(), std::min<size_t>(label_size, kMaxLabel)}; }
  };

  const Slot& latest() const { return slots_[(count_ - 1) % slots_.size()]; }

  uint64_t count_ = 0;
  std::array<Slot, 16> slots_;
};

// A trace keeps the first kMaxTraceRecords collectives that end, on any device, while it is on.
inline constexpr size_t kMaxTraceRecords = 1 << 20;
void StartTrace();
std::vector<Record> StopTrace();

}  // namespace weft
