#include "collectives/history.h"

#include <atomic>
#include <mutex>

#include "collectives/label.h"

namespace weft {
namespace {

struct Trace {
  std::mutex mutex;
  std::vector<Record> records;
};

std::atomic<bool> tracing{false};

Trace& TheTrace() {
  static Trace* const trace = new Trace;
  return *trace;
}

}  // namespace

std::string UnlabelledRecord::TransportNames() const {
  std::string names;
  for (int bit = 0; transports >> bit != 0; ++bit) {
    if ((transports >> bit & 1) == 0) continue;
    if (!names.empty()) names += '+';
    names += Name(static_cast<Transport>(bit));
  }
  return names.empty() ? "none" : names;
}

void History::Begin(int device, const Tag& tag, const std::string& label, Time now) {
  Slot& slot = slots_[count_ % slots_.size()];
  static_cast<UnlabelledRecord&>(slot) = {.device = device, .tag = tag, .start = now};
  slot.label_size = label.copy(slot.label.data(), kMaxLabel);
  ++count_;
}

void History::End(Record::State state, unsigned transports, Duration waited, Time now) {
  Slot& slot = slots_[(count_ - 1) % slots_.size()];
  slot.end = now;
  slot.waited = waited;
  slot.transports = transports;
  slot.state = state;
  if (tracing.load(std::memory_order_relaxed)) {
    std::lock_guard lock(TheTrace().mutex);
    if (TheTrace().records.size() < kMaxTraceRecords) {
      TheTrace().records.push_back({slot, slot.Label()});
    }
  }
}

void History::Report(EngineStatus& status, Time now) const {
  status.collectives.clear();
  status.current = status.failed = std::nullopt;
  for (uint64_t i = count_ - std::min<uint64_t>(count_, slots_.size()); i < count_; ++i) {
    const Slot& slot = slots_[i % slots_.size()];
    const bool running = slot.state == Record::State::kRunning;
    const std::string label = slot.Label();
    status.collectives.push_back({.label = Title(label),
                                  .launch = slot.tag.launch.number,
                                  .bytes = slot.tag.bytes,
                                  .transport = slot.TransportNames(),
                                  .state = running                              ? "running"
                                           : slot.state == Record::State::kDone ? "done"
                                                                                : "failed",
                                  .duration_us = ((running ? now : slot.end) - slot.start) / 1us,
                                  .age_us = (now - slot.start) / 1us,
                                  .waited_us = slot.waited / 1us,
                                  .source = Source(label)});
    if (running) status.current = slot.tag.collective();
  }
  if (ends_in_failure()) status.failed = latest().tag.collective();
}

void StartTrace() {
  StopTrace();
  tracing = true;
}

std::vector<Record> StopTrace() {
  tracing = false;
  std::lock_guard lock(TheTrace().mutex);
  return std::exchange(TheTrace().records, {});
}

}  // namespace weft
