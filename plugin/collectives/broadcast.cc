// Broadcast. Each device passes the bytes on as they arrive: small data along a tree, and large
// data along a chain that enters each host once.
#include "collectives/trees.h"

namespace weft {
namespace {

// The root, the rest of its island, and then the other islands.
Team Chain(const Group& group) {
  Team chain = group.ring;
  const int root = std::ranges::find(group.shares, 0) - group.shares.begin();
  const int start = *(std::ranges::upper_bound(group.starts, root) - 1);
  std::swap(chain.devices[start], chain.devices[root]);
  std::ranges::rotate(chain.devices, chain.devices.begin() + start);
  chain.me = std::ranges::find(chain.devices, group.ring.Neighbour(0)) - chain.devices.begin();
  return chain;
}

}  // namespace

void Broadcast(Engine& engine, const Group& group, MutableBytes data) {
  if (data.size() > kSmall) {
    PostBroadcast(engine, Chain(group), data);
  } else {
    PostBroadcast(engine, group.ordered, data);
  }
  engine.Complete();
}

}  // namespace weft
