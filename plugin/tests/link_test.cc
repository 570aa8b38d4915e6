#include "tests/links.h"

namespace weft::test {
namespace {

void ForEachTransport(const std::function<void(End&, End&)>& body) {
  for (const Transport transport : {Transport::kLocal, Transport::kShm, Network()}) {
    INFO(std::string(Name(transport)));
    auto [a, b] = MakeEnds(transport);
    REQUIRE(a.link->transport() == transport);
    body(a, b);
  }
  if (Network() == Transport::kTcp && HasTls()) {
    INFO("TLS");
    auto [a, b] = MakeTlsEnds();
    body(a, b);
  }
  for (const bool tls : {false, true}) {
    if (Network() != Transport::kTcp || (tls && !HasTls())) continue;
    INFO("striped, tls = ", tls);
    StripedEnds ends(tls);
    ends.Connect(1);
    body(ends.caller, ends.called);
  }
}

struct Filled {
  Bytes accepted;
  size_t flushed = 0;  // How much it had accepted when Flush was last true.
};

// Sends until the link takes no more.
Filled Fill(End& end, size_t step) {
  const Bytes data = Noise(0, 16 << 20);
  size_t total = 0, flushed = 0;
  while (total + step <= data.size()) {
    const size_t sent = end.link->Send({}, data.subspan(total, step));
    if (sent == 0 && total > 0) break;
    if (sent == 0) end.Wait(true, false);
    total += sent;
    if (end.link->Flush()) flushed = total;
  }
  return {data.first(total), flushed};
}

void CheckArrives(End& end, Bytes expected) {
  Buffer got(expected.size());
  end.Swap({}, got);
  CHECK(Same(got, expected));
}

// Fills the link, and returns the part that has yet to be read. All of that has been flushed.
Bytes FillAndFlush(End& sender, End& receiver, size_t step) {
  const auto [accepted, flushed] = Fill(sender, step);
  size_t read = 0;
  for (const DeadlineCheck check = GiveUpAfter(20s); !sender.link->Flush(); check()) {
    const size_t size = std::min<size_t>(flushed - read, 10'000);
    CheckArrives(receiver, accepted.subspan(std::exchange(read, read + size), size));
  }
  return accepted.subspan(read);
}

std::string NextReadError(End& end) {
  std::byte more[1];
  return ErrorOf([&] { end.Swap({}, more); });
}

TEST_SUITE_BEGIN("network");

TEST_CASE("a link carries a stream each way, however it is cut up") {
  ForEachTransport([](End& a, End& b) {
    for (const auto& [size, step] :
         {std::pair<size_t, size_t>{1, 1}, {700, 1}, {5000, 7}, {600'001, 4099}, {3'000'017, -1}}) {
      Buffer at_a(size + 3), at_b(size);
      auto other = std::async(std::launch::async, [&] { b.Swap(Noise(2, size + 3), at_b, step); });
      a.Swap(Noise(1, size), at_a, step);
      other.get();
      CHECK(Same(at_b, Noise(1, size)));
      CHECK(Same(at_a, Noise(2, size + 3)));
    }
  });
}

TEST_CASE("a new link has nothing to read and room to send") {
  ForEachTransport([](End& a, End&) {
    CHECK(a.link->Peek().empty());
    a.link->Consume(0);
    CHECK_EQ(a.link->Send({}, {}), 0);
    CHECK_NOTHROW(a.Wait(true, false));
  });
}

TEST_CASE("what a full link has flushed arrives with no more calls by the sender") {
  ForEachTransport([](End& a, End& b) {
    for (const size_t step : {100'003, 1001}) {
      CheckArrives(b, FillAndFlush(a, b, step));
    }
  });
}

TEST_CASE("a sender sleeps until a late reader makes room") {
  ForEachTransport([](End& a, End& b) {
    const Bytes data = Noise(0, Fill(a, 65'536).accepted.size() + 300'000);
    auto sender = std::async(std::launch::async, [&] { a.Swap(data.last(300'000), {}); });
    std::this_thread::sleep_for(50ms);
    CheckArrives(b, data);
    sender.get();
  });
}

TEST_CASE("the end of a stream comes after all its data, and leaves the other way open") {
  ForEachTransport([](End& a, End& b) {
    const Bytes accepted = FillAndFlush(a, b, 50'001);
    a.link->CloseSend();
    CheckArrives(b, accepted);
    CHECK_EQ(NextReadError(b), "closed its connection");
    b.Swap(Noise(3, 100), {});
    CheckArrives(a, Noise(3, 100));
  });
}

TEST_CASE("a peer that has gone is noticed in both directions, after its last data") {
  for (const Transport transport : {Transport::kShm, Network()}) {
    INFO(std::string(Name(transport)));
    auto [a, b] = MakeEnds(transport);
    const Bytes accepted = FillAndFlush(a, b, 50'001);
    a.link.reset();
    CheckArrives(b, accepted);
    CHECK_EQ(NextReadError(b), "closed its connection");
    CHECK_THROWS_AS(b.Swap(Noise(0, 16 << 20), {}), LinkError);
  }
}

TEST_SUITE_END();

TEST_CASE("a device reads what another of its process lends where it lies") {
  auto [a, b] = MakeEnds(Transport::kLocal);
  const Bytes head = Noise(1, 64), body = Noise(2, 1 << 20);
  REQUIRE_EQ(a.link->Lend(head, body), head.size());
  CheckArrives(b, head);
  CHECK_EQ(a.link->Lend({}, body), 0);
  CHECK_EQ(b.link->Peek().data(), body.data());
  b.link->Consume(1000);
  CHECK_EQ(a.link->Lend({}, body), 1000);
}

TEST_CASE("a loan that is recalled at any moment loses no byte, and repeats none") {
  auto [a, b] = MakeEnds(Transport::kLocal);
  const size_t size = 100'000, count = kBytesAreSlow ? 10 : 200;
  auto reader = std::async(std::launch::async, [&] {
    Buffer got(size * count);
    b.Swap({}, got, 7001);
    return got;
  });
  for (size_t i = 0; i < count; ++i) {
    const Bytes next = Noise(0, size * count).subspan(i * size, size);
    Buffer lent(next.begin(), next.end());
    size_t taken = 0;
    for (size_t tries = 0; tries <= i * i / 8 && taken < size; ++tries) {
      taken += a.link->Lend({}, Bytes(lent).subspan(taken));
    }
    taken += a.link->Recall();
    std::ranges::fill(lent, std::byte{0});
    a.Swap(next.subspan(taken), {});
  }
  CHECK(Same(reader.get(), Noise(0, size * count)));
}

}  // namespace
}  // namespace weft::test
