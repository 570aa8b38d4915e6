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

// Of Python's threads.
struct Stacks {
  std::string text;  // As faulthandler writes it.
  uint64_t main_thread = 0;
  bool holds_gil = false;
  int64_t age_us = 0;
};

struct NodeStatus {
  std::optional<std::string> failure;
  bool finished = false;
  std::vector<RankStatus> ranks;
  uint64_t failed_launches = 0;  // One for each device that it failed on.
  uint32_t epoch = 0;
  int32_t processes = 0;
  int32_t members = 0;  // Those that have neither been lost nor finished.
  std::optional<Stacks> stacks;
};

using StackSource = std::optional<Stacks> (*)();
void SetStackSource(StackSource source);
// It may take most of a second.
std::optional<Stacks> TakeStacks();

// `engine` and `stall` are read at different moments, so the stall may be another collective's.
RankStatus MakeRankStatus(int device, int lane, EngineStatus engine, const Stall& stall);

// Answers a caller of QueryStatus.
void SendStatus(Connection& connection, NodeStatus status);
// Asks a process of a running job. Throws LinkError.
NodeStatus QueryStatus(const std::string& address, int port, const Security& security,
                       Duration limit, bool with_stacks = false);

// For job/codec.h. The names are public: they are the keys of weft.status().

void Fields(PeerTimes& times, auto&& field) {
  field("waited_us", times.waited_us);
  field("moving_us", times.moving_us);
  field("blocked_us", times.blocked_us);
}

void Fields(RecentLink& link, auto&& field) {
  field("peer", link.peer);
  field("collective_count", link.collective_count);
  field("bytes_received", link.bytes_received);
  field("timed_bytes", link.timed_bytes);
  field("timed_us", link.timed_us);
  Fields(link.times, field);
}

void Fields(Recent& recent, auto&& field) {
  field("duration_us", recent.duration_us);
  field("age_us", recent.age_us);
  field("collective_count", recent.collective_count);
  field("arrived_last", recent.arrived_last);
  field("longest_wait_us", recent.longest_wait_us);
  field("links", recent.links);
}

void Fields(LinkStatus& link, auto&& field) {
  field("peer", link.peer);
  field("transport", link.transport);
  field("bytes_sent", link.bytes_sent);
  field("bytes_received", link.bytes_received);
  Fields(link.times, field);
}

void Fields(CollectiveStatus& collective, auto&& field) {
  field("label", collective.label);
  field("launch", collective.launch);
  field("bytes", collective.bytes);
  field("transport", collective.transport);
  field("state", collective.state);
  field("duration_us", collective.duration_us);
  field("age_us", collective.age_us);
  field("waited_us", collective.waited_us);
  field("source", collective.source);
}

void Fields(RankStatus& rank, auto&& field) {
  field("device", rank.device);
  field("lane", rank.lane);
  field("links", rank.engine.links);
  field("collectives", rank.engine.collectives);
  field("waiting_for", rank.waiting_for);
  field("waited_ms", rank.waited_ms);
  field("collective_count", rank.engine.collective_count);
  field("arrived_last", rank.engine.arrived_last);
  field("recent", rank.engine.recent);
  field("current", rank.engine.current);  // Only for pjrt_inspect.
}

void Fields(Stacks& stacks, auto&& field) {
  field("text", stacks.text);
  field("main_thread", stacks.main_thread);
  field("holds_gil", stacks.holds_gil);
  field("age_us", stacks.age_us);
}

void Fields(NodeStatus& status, auto&& field) {
  field("failure", status.failure);
  field("finished", status.finished);
  field("ranks", status.ranks);
  field("failed_launches", status.failed_launches);
  field("epoch", status.epoch);
  field("processes", status.processes);
  field("members", status.members);
  field("stacks", status.stacks);  // Only for pjrt_inspect.
}

}  // namespace weft
