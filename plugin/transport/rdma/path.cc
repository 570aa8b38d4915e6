#include "transport/rdma/path.h"

#include "transport/rdma.h"

namespace weft::rdma {

Path FindPath(const Endpoint& self, const Endpoint& peer, const Options& options) {
  if (peer.is_roce != self.is_roce) {
    throw RdmaUnavailable("one port is InfiniBand and the other RoCE. Set WEFT_RDMA_DEVICE.");
  }
  const std::string keys =
      Cat("(", PartitionText(self.partition_key), " and ", PartitionText(peer.partition_key), ")");
  if (((self.partition_key ^ peer.partition_key) & ~kFullMember) != 0) {
    throw RdmaUnavailable("the ports are in different partitions ", keys,
                          ". Give every host the same WEFT_RDMA_PKEY.");
  }
  if (((self.partition_key | peer.partition_key) & kFullMember) == 0) {
    throw RdmaUnavailable("neither port is a full member of its partition ", keys,
                          ". Choose another with WEFT_RDMA_PKEY.");
  }
  // A port that needs the header, such as a virtual function, needs it on what it receives too.
  return {.is_global = self.is_roce || self.needs_grh || peer.needs_grh || peer.lid == 0 ||
                       !InOneSubnet(self.gid, peer.gid),
          .traffic_class = options.traffic_class,
          .service_level = options.service_level};
}

}  // namespace weft::rdma
