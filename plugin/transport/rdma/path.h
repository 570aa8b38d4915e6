// How packets get from one port to another. It makes no verbs calls, so any ports can be tested.
#pragma once

#include "transport/rdma/choice.h"

namespace weft::rdma {

// What one end must know of the other. It is sent as it is.
struct Endpoint {
  Gid gid{};
  uint64_t ring_address = 0;
  uint32_t ring_key = 0;
  uint32_t ring_size = 0;
  uint32_t number = 0;
  uint32_t first_packet = 0;
  uint32_t largest_message = 0;
  uint16_t lid = 0;
  uint16_t partition_key = 0;
  uint8_t mtu = 0;
  uint8_t is_roce = 0;
  uint8_t needs_grh = 0;
  uint8_t unused[5] = {};
};
static_assert(sizeof(Endpoint) == 56);

// As the fields of ibv_ah_attr.
struct Path {
  bool is_global = false;  // Packets have a global routing header.
  uint8_t traffic_class = 0;
  uint8_t service_level = 0;
};

// Throws RdmaUnavailable if the two can't talk.
Path FindPath(const Endpoint& self, const Endpoint& peer, const Options& options);

}  // namespace weft::rdma
