#pragma once

#include "transport/rdma/queue_pair.h"

namespace weft::rdma {

// A link over a connected queue pair. The connection carries nothing more: it stays open because
// the peer's kernel closes it when the peer dies, which a queue pair would not show.
std::unique_ptr<Link> MakeRdmaLink(std::unique_ptr<QueuePair> pair, ConnectionPtr connection);

}  // namespace weft::rdma
