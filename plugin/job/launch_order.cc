#include "job/launch_order.h"

namespace weft {

void LaunchOrder::Add(Entry& entry) {
  std::lock_guard lock(mutex_);
  CliqueState& clique = cliques_[entry.launch.clique];
  entry.launch.number = ++clique.added[entry.device];
  if (entry.launch.number > clique.settled + clique.unsettled.size()) {
    clique.unsettled.emplace_back();
  }
  entry.turn = lanes_[{entry.device, entry.lane}].added++;
  ++running_;
}

Failures LaunchOrder::AwaitTurn(const Entry& entry) {
  std::unique_lock lock(mutex_);
  const CliqueState& clique = cliques_[entry.launch.clique];
  const LaneState& lane = lanes_[{entry.device, entry.lane}];
  // What it waits for is this process's own work, whose waits on peers have their deadlines.
  ended_.wait(lock, [&] {
    return lane.turn == entry.turn &&
           (!entry.has_peers || clique.settled + 1 == entry.launch.number);
  });
  // One program drives all the devices of a process, so they can't fall out of step.
  return entry.has_peers ? clique.failures : Failures{};
}

void LaunchOrder::End(const Entry& entry, bool failed) {
  std::lock_guard lock(mutex_);
  LaneState& lane = lanes_[{entry.device, entry.lane}];
  lane.ended[entry.turn] = failed ? std::optional(entry.launch) : std::nullopt;
  for (; auto ended = lane.ended.extract(lane.turn); ++lane.turn) {
    if (const auto& failure = ended.mapped())
      lane.latest_failure[failure->clique] = failure->number;
  }

  CliqueState& clique = cliques_[entry.launch.clique];
  Outcome& outcome = clique.unsettled[entry.launch.number - clique.settled - 1];
  ++outcome.ended;
  outcome.failed |= failed;
  while (!clique.unsettled.empty() && clique.unsettled.front().ended == entry.local_devices) {
    ++clique.settled;
    if (clique.unsettled.front().failed) {
      clique.failures = {clique.failures.count + 1, static_cast<uint32_t>(clique.settled)};
    }
    clique.unsettled.pop_front();
  }
  --running_;
  ended_.notify_all();
}

bool LaunchOrder::WaitUntilIdle(Duration limit) {
  std::unique_lock lock(mutex_);
  return ended_.wait_for(lock, limit, [&] { return running_ == 0; });
}

bool LaunchOrder::HasFailedSince(int device, int lane, LaunchId launch) {
  std::lock_guard lock(mutex_);
  return lanes_[{device, lane}].latest_failure[launch.clique] >= launch.number;
}

}  // namespace weft
