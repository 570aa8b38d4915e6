#include <random>

#include "job/diagnosis.h"
#include "tests/reference.h"
#include "transport/tcp/checked.h"

namespace weft::test {
namespace {

const Topology& FourProcesses() {
  static const Topology topology({{"a"}, {"b"}, {"c"}, {"d"}}, 0);
  return topology;
}

Stall Waits(int device, std::vector<int32_t> peers, LaunchId launch = {1, 1},
            uint64_t program = 1) {
  return {device, 5000, {launch, program}, Cat("op ", device), std::move(peers), {launch}};
}

Stalls Index(const std::vector<Stall>& list) {
  Stalls stalls;
  for (const Stall& stall : list) stalls[stall.device] = &stall;
  return stalls;
}

std::string Deadlock(const std::vector<Stall>& list) {
  return FindDeadlock(Index(list), FourProcesses()).value_or("");
}

std::vector<Notice> EveryNotice() {
  return {notice::Beat{{Waits(0, {1, 2}), Stall{}}},
          notice::Verdict{{{0, 2, 1}}},
          notice::Failure{Code::kUnavailable, "gone"},
          notice::Abort{{3, 4}, "raised"},
          notice::Left{2, 1},
          notice::AllLeft{1},
          notice::Closing{}};
}

TEST_CASE("different programs in one launch are a deadlock") {
  CHECK_MENTIONS(Deadlock({Waits(1, {2}), Waits(3, {2}, {1, 1}, 2)}),
                 "process 1 (b) and process 3 (d) disagree: op 1 (launch 1");
  CHECK_EQ(Deadlock({Waits(1, {2}), Waits(3, {2})}), "");
  CHECK_EQ(Deadlock({Waits(0, {1}, {1, 2}, 2), Waits(1, {2})}), "");
}

TEST_CASE("a cycle through launches on different devices is a deadlock, once it has settled") {
  std::vector<Stall> cycle{Waits(0, {1}, {1, 1}), Waits(1, {2}, {2, 1}), Waits(2, {0}, {3, 1})};
  CHECK_MENTIONS(Deadlock(cycle), "on other devices");
  SUBCASE("a wait that has just begun") { cycle[1].waited_ms = 200; }
  SUBCASE("a peer that has done its part") { cycle[1].started.push_back({1, 1}); }
  SUBCASE("a chain that ends at a slow device") { cycle[2].peers = {3}; }
  CHECK_EQ(Deadlock(cycle), "");
}

TEST_CASE("the advice on a lost process follows the error's kind, whatever its words") {
  using enum LinkError::Kind;
  const auto loss = [](const auto& thrown) {
    try {
      throw thrown;
    } catch (...) {
      return DescribeLoss(FourProcesses(), 1, CurrentLinkError());
    }
  };
  CHECK_EQ(loss(LinkError(kClosed, "went")),
           "process 1 (b) went. It probably crashed: see its log.");
  CHECK_EQ(loss(LinkError(kSilent, "went")), "process 1 (b) went. Check its host and the network.");
  CHECK_EQ(loss(LinkError(kProtocol, "closed")), "process 1 (b) closed.");
  CHECK_EQ(loss(std::runtime_error("closed")), "process 1 (b) closed.");
}

TEST_CASE("notices cross a socket unchanged") {
  auto [first, second] = SocketPair();
  ConnectionPtr connection = MakeCheckedConnection(std::move(first));
  Connection& senders = *connection;
  NoticeStream sender(std::move(connection), nullptr);
  NoticeStream receiver(MakeCheckedConnection(std::move(second)), nullptr);
  for (const Notice& notice : EveryNotice()) sender.Post(notice);
  sender.Flush();
  const Stall stall = std::get<notice::Beat>(receiver.Next().value()).stalls.at(0);
  CHECK((stall.label == "op 0" && stall.peers == std::vector{1, 2} && stall.waited_ms == 5000));
  for (size_t i = 1; i < EveryNotice().size(); ++i) {
    CHECK(Same(Encode(receiver.Next().value()), Encode(EveryNotice()[i])));
  }
  CHECK_FALSE(receiver.Next().has_value());
  senders.SendAll(BytesOf(uint32_t{kMaxNoticeSize + 1}), GiveUpAfter(10s));
  CHECK_THROWS_AS(receiver.Next(), LinkError);
}

TEST_CASE("a long cause keeps both its ends") {
  const notice::Abort abort{{}, "first" + std::string(3 * kMaxCause, '-') + "last"};
  const std::string cause = std::get<notice::Abort>(Decode(Encode(abort))).cause;
  CHECK_EQ(cause.size(), kMaxCause);
  CHECK((cause.starts_with("first") && cause.ends_with("last")));
}

TEST_CASE("fuzz: a damaged notice is refused, or is exactly some other notice") {
  const std::vector<Notice> notices = EveryNotice();
  std::mt19937 random(1);
  int refused = 0, accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    Buffer bytes = Encode(notices[round % notices.size()]);
    for (int changes = 1 + random() % 2; changes > 0; --changes) {
      bytes[random() % bytes.size()] = std::byte(random() % 2 ? random() : random() % 4);
    }
    if (round % 5 == 0) bytes.resize(random() % (bytes.size() + 8));
    try {
      REQUIRE(Same(Encode(Decode(bytes)), bytes));
      ++accepted;
    } catch (const LinkError&) {
      ++refused;
    }
  }
  CHECK_GT(refused, 500);
  CHECK_GT(accepted, 500);
}

}  // namespace
}  // namespace weft::test
