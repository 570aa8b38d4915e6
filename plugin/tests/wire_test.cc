// A network that damages, repeats and resets. Process 0 calls process 1 for their link, and process
// 1 calls process 0 for its control connection, so each is the first at the other's relay.
#include <netinet/in.h>
#include <sys/socket.h>

#include <random>

#include "tests/links.h"

namespace weft::test {
namespace {

// Each with a relay in front of it.
class Relayed : public Cluster {
 public:
  explicit Relayed(bool tls, int hosts = 2, int connections = 1)
      : Cluster(Hosts(hosts), {.rdma = [](int) { return nullptr; },
                               .tls = tls,
                               .relays = true,
                               .connections = connections}) {}

  // Each device's error. A sum that is wrong fails the test.
  std::vector<std::string> Sum(size_t size) {
    const std::vector<int> all = devices();
    Buffer expected(size);
    for (const int device : all) AddWords(expected, Noise(device, size));
    return Launch(all, [&](Engine& engine) {
      const int self = engine.device();
      Buffer out(size);
      RunOne(engine, MakeOperation(node(self), OpKind::kAllReduce, all, self), Noise(self, size),
             out);
      CHECK(Same(out, expected));
    });
  }

  std::string Name(int process) { return topology().DescribeProcess(process); }

  std::string AwaitFailure(int process) {
    for (const DeadlineCheck check = GiveUpAfter(30s);; std::this_thread::sleep_for(2ms), check()) {
      if (const auto failure = node(process).membership().failure()) return failure->what();
    }
  }
};

void ForClearAndTls(const std::function<void(bool tls)>& body) {
  for (const bool tls : {false, true}) {
    INFO("tls = ", tls);
    if (!tls || HasTls()) body(tls);
  }
}

Relay::Meddler Flip(Relay::Flow target, size_t place, int bit) {
  return [=](Relay::Flow flow, size_t offset, Buffer& bytes) {
    if (flow == target && place - offset < bytes.size())
      bytes[place - offset] ^= std::byte(1 << bit);
  };
}

bool Contains(Bytes whole, Bytes part) { return !std::ranges::search(whole, part).empty(); }

TEST_CASE("a bit that is flipped anywhere on a link fails the launch, and names the link") {
  ForClearAndTls([](bool tls) {
    std::mt19937 random(1);
    // Every byte of a small frame, and then seeded places in large ones, of which half are early.
    for (size_t round = 0; round < (kBytesAreSlow ? 20 : 120); ++round) {
      const size_t size = round < 78 ? 8 : 300'000;
      const size_t place = size == 8 ? round : random() % (round % 2 ? size : 128);
      const Relay::Flow flow{0, random() % 2 == 0};
      INFO("byte ", place, " of ", size);
      Relayed job(tls);
      CheckNoErrors(job.Sum(8));
      job.relay(1).Meddle(Flip(flow, job.relay(1).Seen(flow).size() + place, random() % 8));
      const int receiver = flow.from_caller;
      CHECK_MENTIONS(job.Sum(size)[receiver],
                     Cat("data from ", job.Name(1 - receiver), " to ", job.Name(receiver),
                         " was damaged on their TCP link"));
      CHECK_MENTIONS(job.AwaitFailure(1 - receiver), "was damaged on their TCP link");
    }
  });
}

// Sums until the link's further connections have all carried data from process 0.
void Widen(Relayed& job, int connections) {
  for (int index = 0; index < connections; ++index) {
    for (const DeadlineCheck check = GiveUpAfter(30s);
         job.relay(1).Seen({index, true}).size() < 10'000; check()) {
      CheckNoErrors(job.Sum(600'000));
    }
  }
}

TEST_CASE("a bit that is flipped on any of a link's connections fails the launch") {
  ForClearAndTls([](bool tls) {
    for (const int connection : {0, 1, 2}) {
      Relayed job(tls, 2, 3);
      Widen(job, 3);
      const Relay::Flow flow{connection, true};
      job.relay(1).Meddle(Flip(flow, job.relay(1).Seen(flow).size() + 1000, 0));
      std::string error;
      for (int round = 0; round < 50 && error.empty(); ++round) error = job.Sum(600'000)[1];
      CHECK_MENTIONS(error, "was damaged on their TCP link");
    }
  });
}

TEST_CASE("a link whose further connections are refused goes on with one") {
  Relayed job(false, 2, 4);
  CheckNoErrors(job.Sum(8));
  job.relay(1).Close();
  for (int round = 0; round < 3; ++round) CheckNoErrors(job.Sum(600'000));
  CHECK_EQ(job.relay(1).connections(), 1);
}

TEST_CASE("a TLS record whose size has grown is not waited for") {
  if (!HasTls()) return;
  Relayed job(true);
  CheckNoErrors(job.Sum(8));
  job.relay(1).Meddle(Flip({0, true}, job.relay(1).Seen({0, true}).size() + 3, 4));
  CHECK_MENTIONS(job.Sum(8)[1], "the size of a TLS record is wrong");
}

TEST_CASE("a bit that is flipped while a link opens costs a second call, or is named") {
  std::mt19937 random(1);
  int second_calls = 0;
  for (size_t place = 0; place < 150; place += kBytesAreSlow ? 23 : 5) {
    for (const bool from_caller : {true, false}) {
      Relayed job(false);
      job.relay(1).Meddle(Flip({0, from_caller}, place, random() % 8));
      const std::vector<std::string> errors = job.Sum(8);
      if (errors == std::vector<std::string>(2)) {
        second_calls += job.relay(1).connections() == 2;
      } else {
        CHECK_MENTIONS(job.AwaitFailure(0), "TCP link");
      }
    }
  }
  CHECK_GT(second_calls, 5);
}

TEST_CASE("damage to a control connection fails the job, and names it") {
  ForClearAndTls([](bool tls) {
    for (const bool from_caller : {true, false}) {
      Relayed job(tls);
      CheckNoErrors(job.Sum(8));
      job.relay(0).Meddle([=](Relay::Flow flow, size_t, Buffer& bytes) {
        if (flow == Relay::Flow{0, from_caller}) bytes.back() ^= std::byte{1};
      });
      for (const int process : {0, 1}) {
        CHECK_MENTIONS(job.AwaitFailure(process),
                       Cat("data from ", job.Name(from_caller), " to ", job.Name(!from_caller),
                           " was damaged on their control connection"));
      }
    }
  });
}

TEST_CASE("no key is ever on the wire, and with TLS nor is any array or label") {
  ForClearAndTls([](bool tls) {
    Relayed job(tls);
    CheckNoErrors(job.Sum(1000));
    QueryStatus(TestAddress(), job.relay(1).port(), TestSecurity(tls), 10s);
    Buffer seen;
    for (const int process : {0, 1}) {
      for (int connection = 0; connection < job.relay(process).connections(); ++connection) {
        for (const bool from_caller : {true, false}) {
          std::ranges::copy(job.relay(process).Seen({connection, from_caller}),
                            back_inserter(seen));
        }
      }
    }
    const Keys keys = TestSecurity().keys;
    const Hello hello;
    CHECK_FALSE((Contains(seen, keys.call) || Contains(seen, keys.answer)));
    for (const Bytes part : {Noise(0, 16), Noise(1, 16), BytesOf(hello.magic),
                             std::as_bytes(std::span(std::string_view("all-reduce")))}) {
      CHECK_EQ(Contains(seen, part), !tls);
    }
  });
}

TEST_CASE("a call that is replayed is refused") {
  ForClearAndTls([](bool tls) {
    Relayed job(tls);
    CheckNoErrors(job.Sum(8));
    QueryStatus(TestAddress(), job.relay(1).port(), TestSecurity(tls), 10s);
    const size_t with_status = job.relay(1).Seen({1, false}).size();
    for (const int connection : {0, 1}) {
      const Buffer call = job.relay(1).Seen({connection, true});
      const Fd socket = ConnectTcp(TestAddress(), job.relay(1).port(), GiveUpAfter(10s));
      SendRaw(socket, call);
      CHECK_LT(ReceiveToEnd(socket).size() + 64, with_status);
    }
    CheckNoErrors(job.Sum(8));
  });
}

TEST_CASE("with TLS, a record that is repeated is refused") {
  if (!HasTls()) return;
  Relayed job(true);
  CheckNoErrors(job.Sum(8));
  job.relay(1).Meddle([last = Buffer()](Relay::Flow flow, size_t, Buffer& bytes) mutable {
    if (flow != Relay::Flow{0, true}) return;
    if (last.empty()) last = bytes;
    bytes = last;
  });
  CheckNoErrors(job.Sum(8));
  CHECK_MENTIONS(job.Sum(8)[1], "TLS refused a record as altered or replayed");
}

TEST_CASE("TLS never talks to a peer in the clear, nor to one with another key") {
  if (!HasTls()) return;
  for (const bool tls : {false, true}) {
    Cluster cluster(Hosts(2), {.tls = tls});
    const int port = cluster.topology().process(1).port;
    for (const Security& other : {TestSecurity(!tls), Security{.tls = true}}) {
      CHECK_MENTIONS(ErrorOf([&] { QueryStatus(TestAddress(), port, other, 10s); }), "refused");
    }
  }
}

TEST_CASE("TLS changes its key as it goes") {
  if (!HasTls()) return;
  auto [a, b] = MakeTlsEnds(5);
  Buffer at_a(2'000'000), at_b(at_a.size());
  auto other = std::async(std::launch::async, [&] { b.Swap(Noise(2, at_a.size()), at_b, 30'000); });
  a.Swap(Noise(1, at_b.size()), at_a, 30'000);
  other.get();
  CHECK((Same(at_a, Noise(2, at_a.size())) && Same(at_b, Noise(1, at_b.size()))));
}

TEST_CASE("links and control connections that are reset between launches are resumed") {
  ForClearAndTls([](bool tls) {
    Relayed job(tls, 3);
    for (int round = 0; round < 12; ++round) {
      CheckNoErrors(job.Sum(round % 2 ? 8 : 100'000));
      job.relay(round % 3).Reset();
    }
    job.node(2).membership().Fail(Error(Code::kAborted, "news"));
    CHECK_EQ(job.AwaitFailure(1), "news");
  });
}

TEST_CASE("what a reset has swallowed is sent again, though its sender has moved on") {
  ForClearAndTls([](bool tls) {
    Relayed job(tls);
    CheckNoErrors(job.Sum(8));
    job.relay(1).Meddle([](Relay::Flow flow, size_t, Buffer& bytes) {
      if (flow.connection == 0) bytes.clear();
    });
    Buffer out(1000);
    const auto permute = [&](Engine& engine) {
      const int self = engine.device();
      const Operation operation{
          .kind = OpKind::kPermute, .source = self - 1, .target = self ? -1 : 1};
      job.InLaunch(engine, {0, 1}, 1, [&] { RunOne(engine, operation, Noise(self, 1000), out); });
    };
    CheckNoErrors(job.OnEach({0}, permute));
    job.relay(1).Reset();
    CheckNoErrors(job.OnEach({1}, permute));
    CHECK(Same(out, Noise(0, 1000)));
  });
}

TEST_CASE("connections that are cut at random in the middle of collectives lose nothing") {
  int connections = 1;
  SUBCASE("one on each link") {}
  SUBCASE("several") { connections = 3; }
  ForClearAndTls([&](bool tls) {
    Cluster cluster(Hosts(3),
                    {.rdma = [](int) { return nullptr; }, .tls = tls, .connections = connections});
    CheckCollective(cluster, OpKind::kAllToAll, cluster.devices(), 8);
    std::set<int> ports;
    for (const int process : {0, 1, 2}) ports.insert(cluster.topology().process(process).port);
    std::atomic<int> cuts = 0, round = 0;
    std::jthread vandal([&](std::stop_token stop) {
      for (std::mt19937 random(1); !stop.stop_requested();) {
        // Either end of any connection. What has been acknowledged can still be read, as after a
        // reset, and what comes later is answered with one.
        const int fd = random() % 64;
        sockaddr_in own{}, peer{};
        socklen_t size = sizeof(own);
        if (getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &size) != 0 ||
            getsockname(fd, reinterpret_cast<sockaddr*>(&own), &size) != 0 ||
            own.sin_family != AF_INET ||
            !(ports.contains(ntohs(own.sin_port)) || ports.contains(ntohs(peer.sin_port)))) {
          continue;
        }
        cuts += shutdown(fd, SHUT_RDWR) == 0;
        // Two to a collective, so that the second may meet the mending of the first.
        for (const int now = round; cuts % 2 == 0 && round == now && !stop.stop_requested();) {
          std::this_thread::sleep_for(1ms);
        }
        std::this_thread::sleep_for(random() % 4000 * 1us);
      }
    });
    for (; cuts < (kBytesAreSlow ? 16 : 50); ++round) {
      const OpKind kind = round % 2 ? OpKind::kAllReduce : OpKind::kAllToAll;
      CheckCollective(cluster, kind, cluster.devices(),
                      round % 3 && !kBytesAreSlow ? 3'000'000 : 60'000);
      REQUIRE_FALSE(cluster.node(0).membership().failure().has_value());
    }
  });
}

TEST_CASE("a link is resumed from its other end if a firewall has closed the first") {
  Relayed job(false, 3);
  CheckCollective(job, OpKind::kAllToAll, job.devices(), 8);
  job.relay(2).Close();
  job.relay(2).Reset();
  CheckCollective(job, OpKind::kAllToAll, job.devices(), 8);
}

TEST_CASE("a reset that has lost acknowledged bytes is blamed on the link") {
  Relayed job(false);
  CheckNoErrors(job.Sum(8));
  job.relay(1).Meddle([](Relay::Flow flow, size_t, Buffer& bytes) {
    if (flow.connection == 0) bytes.clear();
  });
  const Operation send{.kind = OpKind::kPermute, .target = 1};
  Buffer out(12 << 20);
  CheckNoErrors(job.OnEach({0}, [&](Engine& engine) {
    job.InLaunch(engine, {0, 1}, 1, [&] { RunOne(engine, send, Noise(0, out.size()), out); });
  }));
  job.relay(1).Reset(0);
  const Operation receive{.kind = OpKind::kPermute, .source = 0};
  const std::vector<std::string> errors = job.OnEach({1}, [&](Engine& engine) {
    job.InLaunch(engine, {0, 1}, 1, [&] { RunOne(engine, receive, Noise(1, out.size()), out); });
  });
  for (const std::string& error : {errors[0], job.AwaitFailure(0)}) {
    CHECK_MENTIONS(error, Cat("the TCP link between ", job.Name(1), " and ", job.Name(0),
                              " broke while both were alive"));
  }
}

TEST_CASE("a connection that can't be opened again is not taken for a crash") {
  Relayed pair(false);  // It loses its control connection meanwhile.
  CheckNoErrors(pair.Sum(8));
  for (const int process : {0, 1}) pair.relay(process).Close();
  pair.relay(0).Reset();

  Relayed job(false, 3);
  CheckCollective(job, OpKind::kAllToAll, job.devices(), 8);
  for (const int process : {1, 2}) job.relay(process).Close();
  job.relay(2).Reset();  // The link from process 0 is resumed at process 0.
  job.Launch({1, 2}, [&](Engine& engine) {
    const int self = engine.device();
    Buffer data(8);
    RunOne(engine, MakeOperation(job.node(self), OpKind::kAllReduce, {1, 2}, self), data, data);
  });
  for (const int process : {0, 1, 2}) {
    const std::string error = job.AwaitFailure(process);
    for (const std::string& part : {job.Name(1), job.Name(2), Cat("broke while both were alive")}) {
      CHECK_MENTIONS(error, part);
    }
  }
  for (const int process : {0, 1}) {
    CHECK_MENTIONS(pair.AwaitFailure(process),
                   Cat("the control connection between ", pair.Name(process), " and ",
                       pair.Name(1 - process), " broke while both were alive"));
  }
}

TEST_CASE("an outbox has the latest bytes, and all that are needed") {
  const Bytes all = Noise(0, 4 << 20);
  std::mt19937 random(1);
  Outbox outbox;
  outbox.KeepAtLeast(1000);
  uint64_t needed = 0, unbroken = 0;
  for (int step = 0; step < 3000; ++step) {
    const size_t size = random() % (step % 50 ? 300 : 20'000);
    if (random() % 40 == 0 && size > 0) {
      outbox.Skip(size);
      needed = unbroken = outbox.end();
    } else {
      outbox.Append(all.subspan(outbox.end(), size), needed);
      if (random() % 3 == 0) needed += random() % (outbox.end() - needed + 1);
    }
    REQUIRE_LE(outbox.begin(), std::min(needed, std::max(unbroken + 1000, outbox.end()) - 1000));
    const auto [first, second] = outbox.From(outbox.begin());
    REQUIRE(Same(first, all.subspan(outbox.begin(), first.size())));
    REQUIRE(Same(second, all.first(outbox.end()).subspan(outbox.begin() + first.size())));
  }
}

}  // namespace
}  // namespace weft::test
