#include "collectives/algorithms.h"
#include "tests/reference.h"

namespace weft::test {
namespace {

// The connections that leave host 0, and the bytes that it has sent on them.
std::pair<int, uint64_t> Outbound(Cluster& cluster) {
  std::pair<int, uint64_t> total;
  for (const int device : cluster.devices()) {
    if (cluster.topology().process(cluster.topology().owner(device)).machine != 0) continue;
    for (const LinkStatus& link : cluster.LinksOf(device)) {
      if (link.transport != Name(Network())) continue;
      ++total.first;
      total.second += link.bytes_sent;
    }
  }
  return total;
}

TEST_CASE("an all-reduce on 64 hosts opens a logarithmic number of connections") {
  Cluster cluster(Hosts(64));
  CheckCollective(cluster, OpKind::kAllReduce, cluster.devices(), 8);
  for (const int device : cluster.devices()) CHECK_EQ(cluster.LinksOf(device).size(), 6);
  if (kBytesAreSlow) return;
  CheckCollective(cluster, OpKind::kAllReduce, cluster.devices(), 16 * kSmall + 4);
  for (const int device : cluster.devices()) CHECK_LE(cluster.LinksOf(device).size(), 6 + 2);
}

TEST_CASE("every collective is right on 64 devices") {
  Cluster cluster(Hosts(8, {4, 4}));
  CheckCollective(cluster, OpKind::kAllReduce, cluster.devices(), 3 * kSmall);
  CHECK_LE(Outbound(cluster).first, 3 + 2);
  for (const OpKind kind : {OpKind::kAllGather, OpKind::kReduceScatter, OpKind::kAllToAll,
                            OpKind::kPermute, OpKind::kBroadcast}) {
    CheckCollective(cluster, kind, cluster.devices(), 12);
  }
}

TEST_CASE("the bytes between hosts don't grow with the devices per host") {
  constexpr size_t kSize = 6 * kSmall;
  for (const std::vector<int>& processes : {std::vector{1}, {2}, {1, 1}, {3, 2}}) {
    Cluster cluster(Hosts(3, processes));
    CheckCollective(cluster, OpKind::kAllReduce, cluster.devices(), kSize);
    CHECK_EQ(Outbound(cluster).second, 2 * kSize * (3 - 1) / 3);
  }
}

}  // namespace
}  // namespace weft::test
