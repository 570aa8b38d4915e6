// Reduce-scatter. Each way is an all-gather's, backwards, and adds in a fixed order.
//
// Direct, for small data and few devices, large data in one process, and a pair: each sends every
// other its share.
//
// Halving, for small data: each island adds up at its leader. In each round a leader then hands the
// far half of the sums that it holds to the leader of the first of them. At the end it has its own
// island's, and scatters those.
//
// Ring, for large data: each island adds up at its leader. An island's shares start at the next
// leader and go round the ring of leaders, being added to, and then to their devices. The partial
// sums wait in scratch memory.
#include <bit>

#include "collectives/trees.h"

namespace weft {
namespace {

void ScatterDirectly(Engine& engine, const Team& team, Kernel kernel, Bytes in, MutableBytes out) {
  const auto share = [&](int step) {
    return in.subspan(team.Place(step) * out.size(), out.size());
  };
  const Receive* latest = nullptr;
  for (int step = 1; step < team.size(); ++step) {
    engine.Post(Send(team.Neighbour(step), share(step)));
    const Bytes sum = step == 1 ? share(0) : Bytes(out);
    latest = engine.Post(Receive(team.Neighbour(-step), out, sum, kernel, latest));
  }
  engine.Complete();
}

void ScatterByHalving(Engine& engine, const Group& group, Kernel kernel, Bytes in,
                      MutableBytes out) {
  const Team& leaders = group.leaders;
  const size_t size = out.size();
  const MutableBytes all = engine.Scratch(in.size());  // In the ring's order, from this island on.
  for (int i = 0; i < group.size(); ++i) {
    Copy(in.subspan(group.ShareFromIsland(i) * size, size), all.subspan(i * size));
  }
  PostReduce(engine, group.island, kernel, all, all);
  engine.Complete();
  for (int keep = std::bit_floor(leaders.size() - 1u); group.leads() && keep > 0; keep /= 2) {
    const int more = std::min(keep, leaders.size() - keep);
    const MutableBytes sums = all.first(group.Count(0, more) * size);
    Exchange(engine,
             Send(leaders.Neighbour(keep),
                  all.subspan(group.Count(0, keep) * size, group.Count(keep, more) * size)),
             Receive(leaders.Neighbour(-keep), sums, sums, kernel));
  }
  Scatter(engine, group.island, all.first(group.island.size() * size));
  Copy(all.subspan(group.island.me * size, size), out);
}

void ScatterByRing(Engine& engine, const Group& group, Kernel kernel, Bytes in, MutableBytes out) {
  const Team& leaders = group.leaders;
  const bool is_alone = group.island.size() == 1;
  const size_t step = ShareOfWave(group), wave = step * group.size();
  const size_t waves = is_alone ? 1 : 3;  // One for each phase.
  static_assert(3 * kWave <= kMostScratch);
  const MutableBytes scratch = engine.Scratch(waves * wave);
  const auto term = [&](int place, size_t offset, size_t size) {
    return in.subspan(group.shares[place] * out.size() + offset, size);
  };
  const auto sum = [&](int place, size_t offset, size_t size) {
    if (place == group.ring.me && group.leads()) return out.subspan(offset, size);
    return scratch.subspan(offset / step % waves * wave + place * step, size);
  };
  const auto to_leader = [&](size_t offset, size_t size) {
    for (int place = 0; !is_alone && place < group.size(); ++place) {
      PostReduce(engine, group.island, kernel, term(place, offset, size), sum(place, offset, size));
    }
  };
  std::vector<const Receive*> arriving(group.size());
  const auto between_leaders = [&](size_t offset, size_t size) {
    const auto own = [&](int place) {
      return is_alone ? term(place, offset, size) : Bytes(sum(place, offset, size));
    };
    for (int hop = 1; group.leads() && hop < leaders.size(); ++hop) {
      for (const int place : group.Places(group.Island(-hop))) {
        const Bytes bytes = hop == 1 ? own(place) : sum(place, offset, size);
        engine.Post(Send(leaders.Neighbour(1), bytes, arriving[place]));
      }
      for (const int place : group.Places(group.Island(-hop - 1))) {
        arriving[place] = engine.Post(
            Receive(leaders.Neighbour(-1), sum(place, offset, size), own(place), kernel));
      }
    }
  };
  const auto from_leader = [&](size_t offset, size_t size) {
    if (!group.leads()) {
      return (void)engine.Post(Receive(group.island.devices[0], out.subspan(offset, size)));
    }
    for (const int place : group.Places(group.own_island) | std::views::drop(1)) {
      engine.Post(Send(group.ring.devices[place], sum(place, offset, size)));
    }
  };
  InWaves(engine, out.size(), step, to_leader, between_leaders, from_leader);
}

}  // namespace

void ReduceScatter(Engine& engine, const Group& group, Kernel kernel, Bytes in, MutableBytes out) {
  const bool is_small = out.size() <= kSmall && in.size() <= kMostScratch;
  if (group.size() == 1) {
    Copy(in, out);
  } else if (group.size() == 2 || (is_small ? IsFew(group) : group.is_in_process)) {
    ScatterDirectly(engine, group.ordered, kernel, in, out);
  } else if (is_small) {
    ScatterByHalving(engine, group, kernel, in, out);
  } else {
    ScatterByRing(engine, group, kernel, in, out);
  }
}

}  // namespace weft
