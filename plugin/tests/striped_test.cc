// Links of several connections. link_test.cc and wire_test.cc have them too.
#include "tests/links.h"

namespace weft::test {
namespace {

uint64_t Written(const std::shared_ptr<Wire>& wire) { return wire->progress().written; }

void Transfer(End& from, End& to, size_t size) {
  Buffer got(size);
  auto other = std::async(std::launch::async, [&] { to.Swap({}, got); });
  from.Swap(Noise(1, size), {});
  other.get();
  CHECK(Same(got, Noise(1, size)));
}

TEST_CASE("the first large message, in either direction, asks once for more connections") {
  for (const bool from_caller : {true, false}) {
    StripedEnds ends;
    End &from = from_caller ? ends.caller : ends.called,
        &to = from_caller ? ends.called : ends.caller;
    for (int i = 0; i < 20; ++i) Transfer(from, to, 100'000);
    CHECK_EQ(ends.requests, 0);
    for (int i = 0; i < 2; ++i) Transfer(from, to, 300'000);
    CHECK_EQ(ends.requests, 1);
  }
}

TEST_CASE("large messages take every connection, and small ones go back to the first") {
  StripedEnds ends;
  const std::vector wires = {ends.Connect(1), ends.Connect(2), ends.Connect(3)};
  Transfer(ends.caller, ends.called, 2'000'000);
  Transfer(ends.caller, ends.called, 8);
  std::vector<uint64_t> before;
  for (const auto& wire : wires) CHECK_GT(before.emplace_back(Written(wire)), 64 << 10);
  for (int i = 0; i < 20; ++i) Transfer(ends.caller, ends.called, 4000);
  for (size_t i = 0; i < wires.size(); ++i) CHECK_EQ(Written(wires[i]), before[i]);
}

TEST_CASE("nothing is sent on a connection that the other end has not taken up") {
  StripedEnds ends;
  auto [kept, ignored] = MakeConnections(false);
  auto [orphan, dropped] = MakeConnections(false);
  const std::vector wires = {kept->wire(), orphan->wire()};
  ends.at_caller->Add(1, {std::move(kept)});
  ends.at_caller->Add(2, {std::move(orphan)});
  dropped.reset();
  const std::shared_ptr<Wire> sound = ends.Connect(3);
  Transfer(ends.caller, ends.called, 1'000'000);
  Transfer(ends.called, ends.caller, 1'000'000);
  for (const auto& wire : wires) CHECK_LT(Written(wire), 100);
  CHECK_GT(Written(sound), 64 << 10);
}

TEST_CASE("a connection with a number that is taken, or out of range, is refused") {
  StripedEnds ends;
  ends.Connect(1);
  for (const int index : {0, 1, kMostConnections}) CHECK_THROWS_AS(ends.Connect(index), LinkError);
  Transfer(ends.caller, ends.called, 1'000'000);
}

TEST_CASE("every collective is right over links of several connections") {
  Cluster cluster(Hosts(3), {.rdma = [](int) { return nullptr; }, .connections = 3});
  for (const OpKind kind : {OpKind::kAllToAll, OpKind::kAllReduce, OpKind::kAllGather,
                            OpKind::kReduceScatter, OpKind::kPermute, OpKind::kBroadcast}) {
    CheckCollective(cluster, kind, cluster.devices(), kBytesAreSlow ? 420'000 : 1'200'012);
  }
}

}  // namespace
}  // namespace weft::test
