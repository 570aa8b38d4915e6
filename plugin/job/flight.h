// The flight recorder. A process keeps its latest status in a file in memory that its launcher also
// has, and that so outlasts it, however it dies. The launcher reads it and writes it to disk, which
// keeps a slow or full disk away from the job. Only the same build reads this layout.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "collectives/history.h"
#include "job/status.h"

namespace weft {

class Epochs;

struct FlightRecord {
  std::string note;
  int64_t written_us = 0;  // On this machine's steady clock.
  NodeStatus status;
};

void Fields(FlightRecord& record, auto&& field) {
  field("note", record.note);
  field("written_us", record.written_us);
  field("status", record.status);
}

// Has this process record in `fd`, which it then owns. Nodes made earlier keep their histories to
// themselves. Throws if the file can't be used.
void OpenFlightRecorder(int fd);
// Says whose status to record from now on, and what to keep with it.
void RecordFlight(std::weak_ptr<Epochs> epochs, std::string note);

// One that is written straight into the file, if there is one.
std::shared_ptr<History> MakeRecordedHistory(int device);

// Ages count to the time of the call. The status is at most a quarter of a second older than the
// process's last moment. If the process `has_ended`, its latest collectives are exact.
std::optional<FlightRecord> ReadFlightRecord(int fd, bool has_ended);

}  // namespace weft
