// One collective of a program, as one device sees it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "collectives/frame.h"
#include "transport/fabric.h"

namespace weft {

// Devices in some order, and this device's place among them.
struct Team {
  std::vector<int> devices;
  int me = -1;

  int size() const { return devices.size(); }
  // The device `offset` places after this one, going round.
  int Neighbour(int offset) const { return devices[Place(offset)]; }
  int Place(int offset) const { return ((me + offset) % size() + size()) % size(); }
};

// The devices that take part in a collective, arranged as the algorithms need them.
struct Group {
  Group(std::vector<int> devices, int self, const Fabric& fabric);

  Team ordered;             // In the program's order, which gives each its share of the data.
  Team ring;                // With those that share memory next to each other.
  std::vector<int> shares;  // For each place in the ring, that device's place in `ordered`.
  Team nearby;              // Those that share memory with this device. The first leads them.
  Team leaders;             // One from each such neighbourhood. `me` is -1 for the others.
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
