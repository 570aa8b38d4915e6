// What an engine says of itself.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "collectives/frame.h"

namespace weft {

// See collectives/accounts.h.
struct PeerTimes {
  int64_t waited_us = 0;
  int64_t moving_us = 0;
  int64_t blocked_us = 0;
};

struct LinkStatus {
  int32_t peer = 0;
  std::string transport;
  uint64_t bytes_sent = 0;
  uint64_t bytes_received = 0;
  PeerTimes times;
};

struct RecentLink {
  int32_t peer = 0;
  uint64_t collective_count = 0;
  uint64_t bytes_received = 0;
  uint64_t timed_bytes = 0;
  int64_t timed_us = 0;
  PeerTimes times;
};

// From the end of some collective to the end of the latest.
struct Recent {
  int64_t duration_us = 0;
  int64_t age_us = 0;
  uint64_t collective_count = 0;
  uint64_t arrived_last = 0;
  int64_t longest_wait_us = 0;
  std::vector<RecentLink> links;
};

struct CollectiveStatus {
  std::string label;
  uint64_t launch = 0;
  uint64_t bytes = 0;
  std::string transport;  // As Record::TransportNames gives it.
  std::string state;      // "running", "done" or "failed".
  int64_t duration_us = 0;
  int64_t age_us = 0;
  int64_t waited_us = 0;
  std::string source;
};

struct EngineStatus {
  std::vector<LinkStatus> links;
  std::vector<CollectiveStatus> collectives;  // The latest few, oldest first.
  std::optional<CollectiveId> current;        // The last of them, if it is still running,
  std::optional<CollectiveId> failed;         // or if it has failed.
  uint64_t collective_count = 0;
  uint64_t arrived_last = 0;
  Recent recent;
};

}  // namespace weft
