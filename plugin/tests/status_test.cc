#include "job/status.h"

#include <random>

#include "job/codec.h"
#include "tests/reference.h"

namespace weft::test {
namespace {

std::vector<std::byte> EncodeStatus(NodeStatus status) {
  Encoder encoder;
  encoder.Write(status);
  return encoder.Finish();
}

NodeStatus DecodeStatus(Bytes bytes) {
  Decoder decoder(bytes, "status");
  NodeStatus status = decoder.Next<NodeStatus>();
  decoder.Finish();
  return status;
}

NodeStatus SomeStatus() {
  const EngineStatus engine{{{1, "tcp", 2, 3}},
                            {{"all-reduce", 4, 5, "shm+tcp", "running", 6, 7}},
                            CollectiveId{{8, 4}, 9}};
  return {"failed", true, {{0, 1, engine, {1, 2}, 300}, {}}};
}

std::optional<LinkError::Kind> KindOfRefusal(int port, const Keys& keys, Duration limit) {
  try {
    QueryStatus(TestAddress(), port, {keys}, limit);
  } catch (const LinkError& error) {
    return error.kind();
  }
  return std::nullopt;
}

TEST_CASE("a status crosses the wire whole, however long its failure") {
  NodeStatus sent = SomeStatus();
  sent.failure = std::string(3 * kMaxCause, '\xff');
  const NodeStatus got = DecodeStatus(EncodeStatus(sent));
  CHECK((got.failure == sent.failure && got.finished && got.ranks.size() == 2));
  const RankStatus& rank = got.ranks.at(0);
  CHECK((rank.waiting_for == std::vector{1, 2} && rank.engine.current == CollectiveId{{8, 4}, 9}));
  CHECK_EQ(rank.engine.links.at(0).bytes_received, 3);
  CHECK_EQ(rank.engine.collectives.at(0).age_us, 7);
  CHECK_FALSE(got.ranks.at(1).engine.current.has_value());
}

TEST_CASE("fuzz: a damaged status is refused, or is exactly some other status") {
  std::mt19937 random(1);
  int refused = 0, accepted = 0;
  for (int round = 0; round < 2000; ++round) {
    Buffer bytes = EncodeStatus(SomeStatus());
    bytes[random() % bytes.size()] = std::byte(random() % 2 ? random() : random() % 4);
    if (round % 5 == 0) bytes.resize(random() % (bytes.size() + 8));
    try {
      REQUIRE(Same(EncodeStatus(DecodeStatus(bytes)), bytes));
      ++accepted;
    } catch (const LinkError&) {
      ++refused;
    }
  }
  CHECK_GT(refused, 200);
  CHECK_GT(accepted, 200);
}

TEST_CASE("a wait is reported only with the collective that it belongs to") {
  const Stall stall{.waited_ms = 300, .tag = {.launch = {1, 5}, .index = 2}, .peers = {3}};
  const auto waited = [&](std::optional<CollectiveId> current) {
    return MakeRankStatus(0, 0, {.current = current}, stall).waiting_for.size();
  };
  CHECK_EQ(waited(CollectiveId{{1, 5}, 2}), 1);
  CHECK_EQ(waited(CollectiveId{{1, 5}, 3}), 0);
  CHECK_EQ(waited(std::nullopt), 0);
}

TEST_CASE("a query that fails says whether anything of the job is there") {
  using enum LinkError::Kind;
  Cluster cluster(Hosts(2));
  const int port = cluster.topology().process(1).port;
  CHECK((KindOfRefusal(port, {}, 10s) == kRefused));
  CHECK((KindOfRefusal(port, {.call = TestSecurity().keys.call}, 10s) == kRefused));
  const Fd deaf = ListenTcp(TestAddress(), 0, 0);
  CHECK((KindOfRefusal(LocalPort(deaf), TestSecurity().keys, 200ms) == kTimedOut));
}

}  // namespace
}  // namespace weft::test
