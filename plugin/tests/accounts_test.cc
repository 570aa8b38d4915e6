#include "collectives/accounts.h"

#include "tests/cluster.h"

namespace weft::test {
namespace {

// Device 0's accounts, on a clock that the test moves, with device 1 on a clock of its own.
struct Books {
  // Times count from device 0's arrival. Device 1's frame is `ready`, and is taken in `at`.
  void Collective(Duration ready, Duration at) {
    Accounts theirs(1);
    theirs.Begin(now + ready + offset);
    const Stamp stamp = theirs.stamp();
    accounts.Begin(now);
    if (ready > 0s) account.NoteEmpty();
    accounts.Received(account, &stamp, 8, now += at);
    accounts.End(now);
  }

  EngineStatus Status() const {
    EngineStatus status{.links = {{1}}};
    accounts.Report(status, now);
    return status;
  }

  Duration offset{};
  Time now = Time() + 1000h;
  Accounts accounts{0};
  Account& account = accounts.Of(1);
};

bool Near(int64_t microseconds, Duration expected, Duration slack = 1ms) {
  return std::chrono::abs(microseconds * 1us - expected) <= slack;
}

TEST_CASE("waiting and moving are told apart, however far apart the clocks are") {
  for (const Duration offset : {Duration(), Duration(-500h), Duration(36min), Duration(77h)}) {
    Books books{offset};
    books.Collective(1ms, 1ms);
    for (int i = 0; i < 10; ++i) books.Collective(40ms, 47ms);
    const EngineStatus status = books.Status();
    CHECK(Near(status.recent.links.at(0).times.waited_us, 400ms));
    CHECK(Near(status.recent.links.at(0).times.moving_us, 70ms));
    CHECK(Near(status.recent.longest_wait_us, 40ms));
    CHECK((status.collective_count == 11 && status.arrived_last == 0));
  }
}

TEST_CASE("a device that never has to wait is last, and has no measure of the link") {
  Books books{3h};
  for (int i = 0; i < 10; ++i) books.Collective(-40ms, 5us);
  const Recent recent = books.Status().recent;
  CHECK((recent.collective_count == 9 && recent.arrived_last == 9));
  CHECK((recent.links.at(0).times.waited_us == 0 && recent.links.at(0).timed_bytes == 0));
}

TEST_CASE("clocks that drift for days never make a link look slow") {
  for (const Duration drift : {100us, -100us}) {
    Books books;
    for (int second = 0; second < 200'000; ++second) {
      books.offset += drift;
      books.Collective(1s, 1s);
    }
    CHECK(Near(books.Status().links.at(0).times.moving_us, 0s));
  }
}

TEST_CASE("a frame that lay unread for most of an hour spoils nothing") {
  Books books;
  books.Collective(1ms, 1ms);
  books.Collective(-50min, 0s);
  books.Collective(1ms, 1ms);
  books.Collective(40ms, 47ms);
  CHECK(Near(books.Status().links.at(0).times.moving_us, 7ms));
}

TEST_CASE("recent figures forget, but not before they have a few collectives") {
  Books books;
  for (int i = 0; i < 600; ++i) books.Collective(100ms, 100ms);
  for (int i = 0; i < 170; ++i) books.Collective(-1ms, 100ms);
  const Recent recent = books.Status().recent;
  CHECK(Near(recent.duration_us, 15500ms, 500ms));
  CHECK_EQ(recent.arrived_last, recent.collective_count);
  for (int i = 0; i < 10; ++i) books.Collective(60s, 60s);
  CHECK_EQ(books.Status().recent.collective_count, 4);
}

}  // namespace
}  // namespace weft::test
