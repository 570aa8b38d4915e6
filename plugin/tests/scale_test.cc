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

TEST_CASE("small collectives on 64 devices are right, and take few links from each") {
  const Layout uneven{{9}, {1}, {7, 7}, {2}, {3, 1, 1}, {16}, {5}, {1}, {11}};
  for (const Layout& layout : {Hosts(64), Hosts(8, {4, 4}), Hosts(2, {32}), Layout{{64}}, uneven}) {
    Cluster cluster(layout);
    for (const OpKind kind : {OpKind::kAllReduce, OpKind::kAllGather, OpKind::kReduceScatter,
                              OpKind::kAllToAll, OpKind::kPermute, OpKind::kBroadcast}) {
      CheckCollective(cluster, kind, cluster.devices(), 12);
    }
    for (const int device : cluster.devices()) CHECK_LE(cluster.LinksOf(device).size(), 18);
    if (kBytesAreSlow) return;
  }
}

TEST_CASE("only a host's leader calls other hosts") {
  Cluster cluster(Hosts(8, {4, 4}));
  CheckCollective(cluster, OpKind::kAllReduce, cluster.devices(), 3 * kSmall);
  CHECK_LE(Outbound(cluster).first, 3 + 2);
}

TEST_CASE("no more bytes leave a host than must, however many devices it has") {
  for (const std::vector<int>& processes : {std::vector{1}, {2}, {1, 1}, {3, 2}}) {
    Cluster cluster(Hosts(3, processes));
    const size_t own = cluster.devices().size() / 3;
    const auto sent = [&](OpKind kind, size_t size) {
      const uint64_t before = Outbound(cluster).second;
      CheckCollective(cluster, kind, cluster.devices(), size);
      return Outbound(cluster).second - before;
    };
    CHECK_EQ(sent(OpKind::kAllReduce, 6 * kSmall), 2 * 6 * kSmall * (3 - 1) / 3);
    CHECK_EQ(sent(OpKind::kBroadcast, 2 * kSmall), 2 * kSmall);
    for (const size_t size : {size_t{12}, 2 * kSmall}) {
      CHECK_EQ(sent(OpKind::kAllGather, size), 2 * own * size);
      CHECK_EQ(sent(OpKind::kReduceScatter, size), 2 * own * size);
      CHECK_EQ(sent(OpKind::kAllToAll, size), 2 * own * own * size);
    }
  }
}

}  // namespace
}  // namespace weft::test
