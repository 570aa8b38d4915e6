// What a process says of itself, to its own program and to `pjrt_inspect cluster`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "collectives/engine_status.h"
#include "job/notice.h"
#include "transport/admission.h"

namespace weft {

// One lane of one device.
struct RankStatus {
  int32_t device = 0;
  int32_t lane = 0;
  EngineStatus engine;
  // Empty unless its current collective is held up.
  std::vector<int32_t> waiting_for;
  int32_t waited_ms = 0;
};

struct NodeStatus {
  std::optional<std::string> failure;
  bool finished = false;
  std::vector<RankStatus> ranks;
};

// `engine` and `stall` are read at different moments, so the stall may be another collective's.
RankStatus MakeRankStatus(int device, int lane, EngineStatus engine, const Stall& stall);

// Answers a caller of QueryStatus.
void SendStatus(Connection& connection, NodeStatus status);
// Asks a process of a running job. Throws LinkError.
NodeStatus QueryStatus(const std::string& address, int port, const Security& security,
                       Duration limit);

// For job/codec.h. The names are public: they are the keys of weft.status().

void Fields(LinkStatus& link, auto&& field) {
  field("peer", link.peer);
  field("transport", link.transport);
  field("bytes_sent", link.bytes_sent);
  field("bytes_received", link.bytes_received);
}

void Fields(CollectiveStatus& collective, auto&& field) {
  field("label", collective.label);
  field("launch", collective.launch);
  field("bytes", collective.bytes);
  field("transport", collective.transport);
  field("state", collective.state);
  field("duration_us", collective.duration_us);
  field("age_us", collective.age_us);
}

void Fields(RankStatus& rank, auto&& field) {
  field("device", rank.device);
  field("lane", rank.lane);
  field("links", rank.engine.links);
  field("collectives", rank.engine.collectives);
  field("waiting_for", rank.waiting_for);
  field("waited_ms", rank.waited_ms);
  field("current", rank.engine.current);  // Only for pjrt_inspect.
}

void Fields(NodeStatus& status, auto&& field) {
  field("failure", status.failure);
  field("finished", status.finished);
  field("ranks", status.ranks);
}

}  // namespace weft
