// All-gather.
//
// Direct, for small data and few devices, and for large data in one process: each sends its share
// to every other, all in one step.
//
// Doubling, for small data: each island gathers at its leader. In each round a leader then has the
// shares of some islands from its own on, and gets as many again from the leader that is so far
// ahead (Bruck's algorithm). At the end it broadcasts to its island.
//
// Ring, for large data, with no scratch memory: each island's shares go to its leader, round the
// ring of leaders, and from each along its island. So they enter each host once.
#include "collectives/trees.h"

namespace weft {
namespace {

void GatherDirectly(Engine& engine, const Team& team, Bytes in, MutableBytes out) {
  const auto share = [&](int step) { return out.subspan(team.Place(step) * in.size(), in.size()); };
  for (int step = 1; step < team.size(); ++step) {
    engine.Post(Send(team.Neighbour(step), in));
    engine.Post(Receive(team.Neighbour(-step), share(-step)));
  }
  engine.Complete();
  Copy(in, share(0));
}

void GatherByDoubling(Engine& engine, const Group& group, Bytes in, MutableBytes out) {
  const Team& leaders = group.leaders;
  const size_t size = in.size();
  const MutableBytes all = engine.Scratch(out.size());  // In the ring's order, from this island on.
  Copy(in, all.subspan(group.island.me * size));
  Gather(engine, group.island, all.first(group.island.size() * size));
  for (int have = 1; group.leads() && have < leaders.size(); have *= 2) {
    const int more = std::min(have, leaders.size() - have);
    Exchange(engine, Send(leaders.Neighbour(-have), all.first(group.Count(0, more) * size)),
             Receive(leaders.Neighbour(have),
                     all.subspan(group.Count(0, have) * size, group.Count(have, more) * size)));
  }
  PostBroadcast(engine, group.island, all);
  engine.Complete();
  for (int i = 0; i < group.size(); ++i) {
    Copy(all.subspan(i * size, size), out.subspan(group.ShareFromIsland(i) * size));
  }
}

void GatherByRing(Engine& engine, const Group& group, Bytes in, MutableBytes out) {
  const Team& leaders = group.leaders;
  const auto piece = [&](int place, size_t offset, size_t size) {
    return out.subspan(group.shares[place] * in.size() + offset, size);
  };
  const auto to_leader = [&](size_t offset, size_t size) {
    const Bytes own = in.subspan(offset, size);
    if (!group.leads()) return (void)engine.Post(Send(group.island.devices[0], own));
    for (const int place : group.Places(group.own_island) | std::views::drop(1)) {
      engine.Post(Receive(group.ring.devices[place], piece(place, offset, size)));
    }
  };
  std::vector<const Receive*> arriving(group.size());
  const auto between_leaders = [&](size_t offset, size_t size) {
    if (!group.leads()) return;
    const Bytes own = in.subspan(offset, size);
    Copy(own, piece(group.ring.me, offset, size));
    for (int step = 1; step < leaders.size(); ++step) {
      for (const int place : group.Places(group.Island(1 - step))) {
        const Bytes bytes = place == group.ring.me ? own : piece(place, offset, size);
        engine.Post(Send(leaders.Neighbour(1), bytes, arriving[place]));
      }
      for (const int place : group.Places(group.Island(-step))) {
        arriving[place] = engine.Post(Receive(leaders.Neighbour(-1), piece(place, offset, size)));
      }
    }
  };
  const auto from_leader = [&](size_t offset, size_t size) {
    for (int place = 0; group.island.size() > 1 && place < group.size(); ++place) {
      PostBroadcast(engine, group.island, piece(place, offset, size));
    }
  };
  InWaves(engine, in.size(), ShareOfWave(group), to_leader, between_leaders, from_leader);
}

}  // namespace

void AllGather(Engine& engine, const Group& group, Bytes in, MutableBytes out) {
  const bool is_small = in.size() <= kSmall && out.size() <= kMostScratch;
  if (is_small ? IsFew(group) : group.is_in_process) {
    GatherDirectly(engine, group.ordered, in, out);
  } else if (is_small) {
    GatherByDoubling(engine, group, in, out);
  } else {
    GatherByRing(engine, group, in, out);
  }
}

}  // namespace weft
