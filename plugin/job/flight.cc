#include "job/flight.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <condition_variable>

#include "base/crc32c.h"
#include "base/log.h"
#include "base/thread.h"
#include "job/codec.h"
#include "job/epochs.h"

namespace weft {
namespace {

constexpr Duration kSnapshotInterval = 250ms;
// Python's stacks are recorded when the job fails, and this often while no collective ends.
constexpr Duration kStacksInterval = 2s;

// The file is sparse. It has the histories, and then two snapshots that are written in turn, so
// that one of them is always whole.
struct KeptHistory {
  uint64_t serial = 0;  // 0 if it was never used.
  int32_t device = 0;
  History history;
};
constexpr size_t kMostHistories = 2048;
constexpr size_t kHistoriesSize = kMostHistories * sizeof(KeptHistory);

struct SnapshotHeader {
  uint64_t serial = 0;
  uint32_t size = 0;
  uint32_t checksum = 0;
};
constexpr size_t kMostSnapshot = 64 << 20;

off_t SnapshotOffset(uint64_t serial) {
  return kHistoriesSize + serial % 2 * (sizeof(SnapshotHeader) + kMostSnapshot);
}

int64_t Microseconds(Time time) { return time.time_since_epoch() / 1us; }

class Recorder {
 public:
  explicit Recorder(int fd) : fd_(fd) {
    void* memory = MAP_FAILED;
    if (ftruncate(fd, SnapshotOffset(1)) == 0) {
      memory = mmap(nullptr, kHistoriesSize, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    }
    if (memory == MAP_FAILED) throw Error(Code::kResourceExhausted, ErrnoText(errno));
    histories_ = static_cast<KeptHistory*>(memory);
    StartThread("weft-recorder", [this] { Run(); }).detach();
  }

  std::shared_ptr<History> Make(int device) {
    std::lock_guard lock(mutex_);
    const auto free = std::ranges::find_if(users_, &std::weak_ptr<History>::expired);
    const size_t place = free - users_.begin();
    if (place == kMostHistories) return std::make_shared<History>();
    auto* const kept = new (histories_ + place) KeptHistory{++histories_made_, device};
    const std::shared_ptr<History> made(&kept->history, [](History*) {});
    (free == users_.end() ? users_.emplace_back() : *free) = made;
    return made;
  }

  void Follow(std::weak_ptr<Epochs> epochs, std::string note) {
    {
      std::lock_guard lock(mutex_);
      epochs_ = std::move(epochs);
      note_ = std::move(note);
    }
    if (const std::shared_ptr<Node> node = CurrentNode()) Write(node->Status(true));
  }

 private:
  std::shared_ptr<Node> CurrentNode() {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Epochs> epochs = epochs_.lock();
    lock.unlock();
    return epochs ? epochs->current() : nullptr;
  }

  void Run() {
    bool had_failed = false;
    uint64_t collectives = 0;
    Time stacks_taken, stacks_due = Clock::now() + kStacksInterval;
    for (std::optional<Stacks> stacks;;) {
      const Time next = Clock::now() + kSnapshotInterval;
      if (const std::shared_ptr<Node> node = CurrentNode()) {
        if (!had_failed) node->membership().WaitForEnding(kSnapshotInterval);
        NodeStatus status = node->Status(true);
        uint64_t count = 0;
        for (const RankStatus& rank : status.ranks) count += rank.engine.collective_count;
        if (std::exchange(collectives, count) != count || status.finished) {
          stacks.reset();
          stacks_due = Clock::now() + kStacksInterval;
        }
        const bool has_just_failed = status.failure && !had_failed;
        had_failed = status.failure.has_value();
        const auto write = [&] {
          status.stacks = stacks;
          if (stacks) status.stacks->age_us = (Clock::now() - stacks_taken) / 1us;
          Write(status);
        };
        write();
        if (!status.finished && (had_failed ? has_just_failed : Clock::now() >= stacks_due)) {
          stacks = TakeStacks();
          stacks_taken = Clock::now();
          stacks_due = stacks_taken + kStacksInterval;
          write();
        }
      }
      std::this_thread::sleep_until(next);
    }
  }

  void Write(NodeStatus status) {
    std::lock_guard lock(mutex_);
    FlightRecord record{note_, Microseconds(Clock::now()), std::move(status)};
    Encoder encoder;
    encoder.Write(record);
    const std::vector<std::byte> bytes = encoder.Finish();
    if (bytes.size() > kMostSnapshot) return;
    const SnapshotHeader header{++snapshots_, static_cast<uint32_t>(bytes.size()), Crc32c(bytes)};
    const off_t offset = SnapshotOffset(header.serial);
    const bool is_written = pwrite(fd_, bytes.data(), bytes.size(), offset + sizeof(header)) >= 0 &&
                            pwrite(fd_, &header, sizeof(header), offset) >= 0;
    if (!is_written && !std::exchange(has_warned_, true)) {
      Log(LogLevel::kWarning, "cannot write the flight record: ", ErrnoText(errno));
    }
  }

  const int fd_;
  KeptHistory* histories_;

  std::mutex mutex_;
  std::vector<std::weak_ptr<History>> users_;
  uint64_t histories_made_ = 0;
  uint64_t snapshots_ = 0;
  bool has_warned_ = false;
  std::weak_ptr<Epochs> epochs_;
  std::string note_;
};

// It lasts as long as the process.
std::atomic<Recorder*> the_recorder{nullptr};

bool ReadAt(int fd, off_t offset, MutableBytes into) {
  return pread(fd, into.data(), into.size(), offset) == std::ssize(into);
}

std::optional<FlightRecord> ReadSnapshot(int fd) {
  uint64_t latest = 0;
  std::vector<std::byte> best;
  for (const off_t offset : {SnapshotOffset(0), SnapshotOffset(1)}) {
    SnapshotHeader header;
    if (!ReadAt(fd, offset, MutableBytesOf(header))) continue;
    if (header.serial <= latest || header.size > kMostSnapshot) continue;
    std::vector<std::byte> bytes(header.size);
    if (!ReadAt(fd, offset + sizeof(header), bytes) || Crc32c(bytes) != header.checksum) continue;
    latest = header.serial;
    best = std::move(bytes);
  }
  if (latest == 0) return std::nullopt;
  return Decoder(best, "flight record").Next<FlightRecord>();
}

void AddHistories(int fd, NodeStatus& status, Time now) {
  std::map<int, KeptHistory> newest;
  KeptHistory kept;
  for (size_t at = 0; at < kHistoriesSize; at += sizeof(kept)) {
    if (!ReadAt(fd, at, MutableBytesOf(kept)) || kept.serial == 0) break;
    if (KeptHistory& own = newest[kept.device]; kept.serial > own.serial) own = kept;
  }
  for (const auto& [device, own] : newest) {
    auto rank = std::ranges::find_if(status.ranks, [device = device](const RankStatus& each) {
      return each.device == device && each.lane == 0;
    });
    if (rank == status.ranks.end()) rank = status.ranks.insert(rank, {device});
    EngineStatus& engine = rank->engine;
    const std::optional<CollectiveId> waited_in = engine.current;
    own.history.Report(engine, now);
    if (waited_in && engine.failed == waited_in) engine.current = waited_in;
    if (engine.current != waited_in) rank->waiting_for.clear();
  }
}

}  // namespace

void OpenFlightRecorder(int fd) { the_recorder = new Recorder(fd); }

void RecordFlight(std::weak_ptr<Epochs> epochs, std::string note) {
  if (Recorder* const recorder = the_recorder) recorder->Follow(std::move(epochs), std::move(note));
}

std::shared_ptr<History> MakeRecordedHistory(int device) {
  Recorder* const recorder = the_recorder;
  return recorder ? recorder->Make(device) : std::make_shared<History>();
}

std::optional<FlightRecord> ReadFlightRecord(int fd, bool has_ended) {
  std::optional<FlightRecord> record = ReadSnapshot(fd);
  if (!record) return record;
  const Time now = Clock::now();
  const int64_t since = Microseconds(now) - record->written_us;
  for (RankStatus& rank : record->status.ranks) {
    rank.engine.recent.age_us += since;
    for (CollectiveStatus& each : rank.engine.collectives) each.age_us += since;
  }
  if (record->status.stacks) record->status.stacks->age_us += since;
  if (has_ended) AddHistories(fd, record->status, now);
  return record;
}

}  // namespace weft
