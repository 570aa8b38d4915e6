// One collective of a program, as one device sees it.
#pragma once

#include <memory>
#include <ranges>
#include <string>
#include <vector>

#include "collectives/frame.h"
#include "transport/fabric.h"

namespace weft {

// `index` is at most `count` outside the range.
inline int Wrap(int index, int count) {
  return index < 0 ? index + count : index < count ? index : index - count;
}

// Devices in some order, and this device's place among them.
struct Team {
  std::vector<int> devices;
  int me = -1;

  int size() const { return devices.size(); }
  // The device `offset` places after this one, going round.
  int Neighbour(int offset) const { return devices[Place(offset)]; }
  int Place(int offset) const { return Wrap(me + offset, size()); }
};

// The devices that take part in a collective, arranged as the algorithms need them.
//
// They form islands, of which only the first device, the leader, talks to other islands. In a group
// that spans hosts, an island is the devices that share memory. In any other, each device is one.
struct Group {
  Group(std::vector<int> devices, int self, const Fabric& fabric);

  int size() const { return ring.size(); }
  bool has_two_levels() const { return leaders.size() < size(); }
  bool leads() const { return island.me == 0; }
  // The number of the island that is `offset` after this device's, going round.
  int Island(int offset) const { return Wrap(own_island + offset, leaders.size()); }
  // The places in the ring of its devices.
  auto Places(int number) const { return std::views::iota(starts[number], starts[number + 1]); }
  // How many devices there are in `count` islands, from the one that is `offset` after this one.
  int Count(int offset, int count) const;
  // The share of the device that is `offset` places in the ring after this island's leader.
  int ShareFromIsland(int offset) const {
    return shares[Wrap(starts[own_island] + offset, size())];
  }

  Team ordered;             // In the program's order, which gives each its share of the data.
  Team ring;                // With those that share memory next to each other.
  std::vector<int> shares;  // For each place in the ring, that device's place in `ordered`.
  Team island;              // This device's.
  Team leaders;             // `me` is -1 for the others.
  std::vector<int> starts;  // Each island's first place in the ring, and then the ring's size.
  int own_island = 0;
  int largest_island = 1;
  bool spans_hosts = false;
  bool is_in_process = false;
};

struct Operation {
  OpKind kind{};
  Reducer reducer = Reducer::kNone;
  DType dtype = DType::kBytes;
  uint32_t index = 0;
  std::string label;  // See collectives/label.h.
  // Null for a permute of weft's own, and for a device that takes no part.
  std::shared_ptr<const Group> group;
  int source = -1;  // A permute's peers; -1 is none.
  int target = -1;
  size_t row_bytes = 0;  // The unit of a ragged all-to-all's offsets and sizes.
};

}  // namespace weft
