// Faults that only RDMA has. These run in the virtual machine of tests/rdma, and know its adapters.
#include <sys/resource.h>
#include <unistd.h>

#include "base/log.h"
#include "tests/links.h"

namespace weft::test {
namespace {

// Process 1 is on an adapter that can't reach the others'.
std::shared_ptr<RdmaPort> OneAstray(int process) {
  return OpenRdmaPort({process == 1 ? "rxe3" : ""}, TestAddress());
}

std::vector<std::string> TrySum(Cluster& cluster) {
  return cluster.Launch({0, 1}, [&](Engine& engine) {
    const int self = engine.device();
    Buffer data(8);
    RunOne(engine, MakeOperation(cluster.node(self), OpKind::kAllReduce, {0, 1}, self), data, data);
  });
}

class LockedLimit {
 public:
  explicit LockedLimit(rlim_t bytes) {
    getrlimit(RLIMIT_MEMLOCK, &before_);
    const rlimit lower{bytes, before_.rlim_max};
    REQUIRE_EQ(setrlimit(RLIMIT_MEMLOCK, &lower), 0);
  }
  ~LockedLimit() { setrlimit(RLIMIT_MEMLOCK, &before_); }

 private:
  rlimit before_;
};

TEST_SUITE_BEGIN("rdma" * doctest::skip(Network() != Transport::kRdma));

TEST_CASE("adapters that are down or have no address are skipped") {
  SetLogLevel(LogLevel::kInfo);
  const std::string chosen = OpenTestPort()->choice().name();
  SetLogLevel(LogLevel::kWarning);
  const std::vector<rdma::PortInfo> ports = rdma::SurveyPorts();
  REQUIRE_EQ(ports.size(), 4);
  for (const rdma::PortInfo& port : ports) {
    CHECK_EQ(port.state, port.device == "rxe0" ? "down" : "active");
  }
  const rdma::PortInfo& usable = ports[2];
  CHECK((usable.link_layer == "Ethernet" && usable.mtu == 4096));
  std::map<std::string, rdma::GidEntry> gids;
  for (const rdma::GidEntry& entry : usable.gids) gids[rdma::GidText(entry.gid)] = entry;
  const rdma::GidEntry& own = gids.at("::ffff:" + TestAddress());
  CHECK_EQ(own.type, "RoCE v2");
  CHECK_MESSAGE(own.index >= std::ssize(gids), "the table should have a hole");
  CHECK_EQ(chosen, Cat("rxe2:1:", own.index));
  CHECK_MENTIONS(ErrorOf([] { OpenRdmaPort({"rxe0"}, TestAddress()); }), "rxe0:1 is down");
}

TEST_CASE("hosts that lack RDMA are reached over TCP") {
  Cluster cluster(Hosts(3), {.rdma = [](int i) { return i == 1 ? nullptr : OpenTestPort(); }});
  CheckCollective(cluster, OpKind::kAllToAll, cluster.devices(), 100'000);
  CHECK_EQ(cluster.LinksOf(0).at(0).transport, "tcp");
  CHECK_EQ(cluster.LinksOf(0).at(1).transport, "rdma");
  CHECK_EQ(cluster.LinksOf(2).at(1).transport, "tcp");
}

TEST_CASE("a failed probe falls back to TCP") {
  Cluster cluster({{1}, {2}}, {.rdma = OneAstray});
  CheckCollective(cluster, OpKind::kAllToAll, cluster.devices(), 100'000);
  for (const LinkStatus& link : cluster.LinksOf(0)) CHECK_EQ(link.transport, "tcp");
}

TEST_CASE("a failed probe is remembered for the pair of hosts, and holds up no status") {
  Cluster cluster({{1}, {1, 1}}, {.rdma = [](int process) { return OneAstray(process > 0); }});
  const auto use = [&](int peer) { CheckCollective(cluster, OpKind::kAllReduce, {0, peer}, 8); };
  auto first = std::async(std::launch::async, use, 1);
  int answers = 0;
  for (; first.wait_for(300ms) == std::future_status::timeout; ++answers) {
    QueryStatus(TestAddress(), cluster.topology().process(1).port, TestSecurity(), 3s);
  }
  CHECK_GT(answers, 1);
  SetLogLevel(LogLevel::kDebug);
  use(2);
  SetLogLevel(LogLevel::kWarning);
  for (const LinkStatus& link : cluster.LinksOf(0)) CHECK_EQ(link.transport, "tcp");
}

TEST_CASE("the adapter with the process's address is chosen, and otherwise each in turn") {
  const auto chosen = [](const std::string& address, int index) {
    return OpenRdmaPort({}, address, index)->choice().port.device;
  };
  for (const int index : {0, 1, 2}) {
    CHECK_EQ(chosen("10.78.0.1", index), "rxe3");
    CHECK_EQ(chosen(TestAddress(), index), "rxe2");
    CHECK_EQ(chosen("127.0.0.1", index), index == 1 ? "rxe3" : "rxe2");
  }
}

TEST_CASE("a link has the traffic class, service level and partition that were asked for") {
  const rdma::Options options{.traffic_class = 106, .service_level = 3, .partition_key = 0x7fff};
  Cluster cluster(Hosts(2), {.forced = Transport::kRdma,
                             .rdma = [&](int) { return OpenRdmaPort(options, TestAddress()); }});
  SetLogLevel(LogLevel::kDebug);
  CheckCollective(cluster, OpKind::kAllReduce, {0, 1}, 100'000);
  SetLogLevel(LogLevel::kWarning);
  CHECK_MENTIONS(ErrorOf([] { OpenRdmaPort({.partition_key = 0x8001}, TestAddress()); }),
                 "rxe2:1 is not in partition 0x8001 of WEFT_RDMA_PKEY (it has 0xffff)");
}

TEST_CASE("an RDMA link outlives a reset of its connection") {
  Cluster cluster(Hosts(2), {.forced = Transport::kRdma, .relays = true});
  CheckCollective(cluster, OpKind::kAllReduce, {0, 1}, 8);
  cluster.relay(1).Reset();
  // Until after it would have been given up.
  for (const Time end = Clock::now() + kResumeLimit + 1s; Clock::now() < end;) {
    CheckCollective(cluster, OpKind::kAllReduce, {0, 1}, 100'000);
    std::this_thread::sleep_for(500ms);
  }
}

TEST_CASE("with TLS, hosts that have RDMA use TCP") {
  if (!HasTls()) return;
  Cluster cluster(Hosts(2), {.tls = true});
  CheckCollective(cluster, OpKind::kAllReduce, {0, 1}, 8);
  CHECK_EQ(cluster.LinksOf(0).at(0).transport, "tcp");
}

TEST_CASE("a failed probe is an error when RDMA is required") {
  Cluster cluster(Hosts(2), {.forced = Transport::kRdma, .rdma = OneAstray});
  const std::vector<std::string> errors = TrySum(cluster);
  for (const int self : {0, 1}) {
    CHECK_MENTIONS(errors[self], cluster.topology().DescribeProcess(1 - self));
    CHECK_MENTIONS(errors[self], "does not work: a probe from");
  }
}

TEST_CASE("a write that is never acknowledged is an error") {
  std::pair<Fd, Fd> sockets = ConnectedSockets();
  const Fd kept_open(dup(sockets.second.get()), "a socket");
  const int number = sockets.second.get();
  const auto connect = [](Fd& socket) {
    return MakeNetworkLink(Transport::kRdma, std::move(socket));
  };
  auto other = std::async(std::launch::async, [&] { return connect(sockets.second); });
  const std::unique_ptr<Link> link = connect(sockets.first);
  other.wait();
  dup2(SocketPair().first.get(), number);
  other.get();  // Its queue pair goes, but its connection doesn't say so.
  const DeadlineCheck check_deadline = GiveUpAfter(60s);
  CHECK_MENTIONS(ErrorOf([&] {
                   for (;; check_deadline()) {
                     link->Send({}, Noise(0, 1000));
                     std::this_thread::sleep_for(20ms);
                   }
                 }),
                 "has not answered over RDMA");
}

TEST_CASE("links give back their locked memory") {
  REQUIRE_NE(geteuid(), 0);
  const LockedLimit limit(32 << 10);
  for (int round = 0; round < 5; ++round) {
    Cluster cluster(Hosts(2), {.forced = Transport::kRdma});
    CheckCollective(cluster, OpKind::kAllReduce, {0, 1}, 100'000);
  }
}

TEST_CASE("too little locked memory is explained") {
  REQUIRE_NE(geteuid(), 0);
  for (const rlim_t bytes : {0, 8192}) {
    const LockedLimit limit(bytes);
    const std::string error = ErrorOf(OpenTestPort);
    CHECK_MENTIONS(error, "needs 16384 bytes");
    CHECK_MENTIONS(error, Cat("is ", bytes, " bytes. Raise it with `ulimit -l unlimited`"));
    CHECK_MENTIONS(error, "--ulimit memlock=-1");
  }
  const LockedLimit one_end_only(16 << 10);
  {
    Cluster cluster(Hosts(2));
    CheckCollective(cluster, OpKind::kAllReduce, {0, 1}, 100'000);
    CHECK_EQ(cluster.LinksOf(0).at(0).transport, "tcp");
  }
  Cluster cluster(Hosts(2), {.forced = Transport::kRdma});
  for (const std::string& error : TrySum(cluster)) CHECK_MENTIONS(error, "ulimit -l");
}

TEST_SUITE_END();

}  // namespace
}  // namespace weft::test
