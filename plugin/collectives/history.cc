#include "collectives/history.h"

#include <atomic>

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

std::string Record::TransportNames() const {
  std::string names;
  for (int bit = 0; transports >> bit != 0; ++bit) {
    if ((transports >> bit & 1) == 0) continue;
    if (!names.empty()) names += '+';
    names += Name(static_cast<Transport>(bit));
  }
  return names.empty() ? "none" : names;
}

void History::Begin(int device, const Tag& tag, const std::string& label) {
  std::lock_guard lock(mutex_);
  Record& record = records_[count_++ % records_.size()];
  record.device = device;
  record.tag = tag;
  record.label = label;
  record.start = Clock::now();
  record.transports = 0;
  record.state = Record::State::kRunning;
}

void History::End(Record::State state, unsigned transports) {
  std::lock_guard lock(mutex_);
  Record& record = records_[(count_ - 1) % records_.size()];
  record.end = Clock::now();
  record.state = state;
  record.transports = transports;
  if (tracing.load(std::memory_order_relaxed)) {
    std::lock_guard trace_lock(TheTrace().mutex);
    if (TheTrace().records.size() < kMaxTraceRecords) TheTrace().records.push_back(record);
  }
}

std::vector<Record> History::Latest() const {
  std::lock_guard lock(mutex_);
  std::vector<Record> latest;
  for (uint64_t i = count_ - std::min<uint64_t>(count_, records_.size()); i < count_; ++i) {
    latest.push_back(records_[i % records_.size()]);
  }
  return latest;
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
