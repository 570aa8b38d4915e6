#include "transport/listener.h"

#include "tests/reference.h"

namespace weft::test {
namespace {

Fd Dial(int port) { return ConnectTcp(TestAddress(), port, GiveUpAfter(10s)); }

// Whether a caller got nothing at all for its trouble.
bool WasDropped(const Fd& socket) { return ReceiveToEnd(socket).empty(); }

TEST_CASE("strangers are told nothing and don't disturb the job") {
  Cluster cluster(Hosts(2), {.relays = true});
  Relay& relay = cluster.relay(1);
  const Keys keys = TestSecurity().keys;
  Digest almost = keys.call;
  almost.back() ^= std::byte{1};
  const std::pair<Hello, Digest> calls[] = {{{.to = 1}, almost},
                                            {{.to = 1}, keys.answer},
                                            {{.magic = 0, .to = 1}, keys.call},
                                            {{.version = kProtocolVersion + 1, .to = 1}, keys.call},
                                            {{.transport = Transport::kShm, .to = 1}, keys.call}};
  for (auto [hello, key] : calls) {
    CHECK_MENTIONS(ErrorOf([&, hello = hello, key = key]() mutable {
                     Call([&] { return Dial(relay.port()); }, hello, {{key, keys.answer}},
                          GiveUpAfter(10s));
                   }),
                   "refused the connection");
  }
  for (int call = 0; call < relay.connections(); ++call) CHECK(relay.Seen({call, false}).empty());
  const Fd noisy = Dial(relay.port());
  SendRaw(noisy, Noise(0, 1000));
  CHECK(WasDropped(noisy));
  CheckCollective(cluster, OpKind::kAllReduce, {0, 1}, 8);
}

TEST_CASE("silent connections don't keep a peer out, and the oldest are dropped") {
  for (const bool tls : {false, HasTls()}) {
    Cluster cluster(Hosts(2), {.tls = tls});
    std::vector<Fd> silent;
    for (int i = 0; i < 200; ++i) silent.push_back(Dial(cluster.topology().process(1).port));
    SendRaw(silent.back(), Noise(0, 3));
    CheckCollective(cluster, OpKind::kAllReduce, {0, 1}, 8);
    CHECK(WasDropped(silent.front()));
  }
}

TEST_CASE("a call that names no device or process of the job is dropped") {
  Cluster cluster(Hosts(2));
  for (Hello hello : {Hello{.from = -1}, Hello{.from = 1, .to = 7},
                      Hello{.purpose = Purpose::kControl, .from = 9},
                      Hello{.purpose = Purpose::kControl, .from = 1}}) {
    const ConnectionPtr connection = Call([&] { return Dial(cluster.topology().process(0).port); },
                                          hello, TestSecurity(), GiveUpAfter(10s));
    std::byte reply[1];
    CHECK_EQ(ErrorOf([&] { connection->ReceiveAll(reply, GiveUpAfter(10s)); }),
             "closed its connection");
  }
  CheckCollective(cluster, OpKind::kAllReduce, {0, 1}, 8);
}

TEST_CASE("the status is given only for the job's keys") {
  Cluster cluster(Hosts(2));
  CheckCollective(cluster, OpKind::kAllReduce, {0, 1}, 24);
  const auto query = [&](const Keys& keys) {
    return QueryStatus(TestAddress(), cluster.topology().process(1).port, {keys}, 10s);
  };
  const EngineStatus status = query(TestSecurity().keys).ranks.at(0).engine;
  CHECK_EQ(status.links.at(0).bytes_sent, 24);
  CHECK_EQ(status.collectives.at(0).label, "all-reduce in test");
  CHECK_MENTIONS(ErrorOf([&] { query({}); }), "belongs to another job");
  CHECK_MENTIONS(ErrorOf([&] { query({.call = TestSecurity().keys.call}); }),
                 "does not know this job's");
}

TEST_CASE("a range of ports that is all in use is an error") {
  const Listener first(TestAddress(), 0, 0, "");
  CHECK_MENTIONS(ErrorOf([&] { Listener(TestAddress(), first.port(), first.port(), ""); }),
                 "Widen WEFT_PORTS");
}

}  // namespace
}  // namespace weft::test
