// Pairs of links, and blocking calls on them.
#pragma once

#include <future>

#include "tests/reference.h"
#include "transport/shm/memory_links.h"
#include "transport/tcp/checked.h"
#include "transport/tcp/striped.h"
#include "transport/tls.h"

namespace weft::test {

struct End {
  std::unique_ptr<Link> link;
  std::shared_ptr<Waker> waker = std::make_shared<Waker>();

  // Sleeps as a rank does, but for so long that a lost wake-up fails the test.
  void Wait(bool to_send, bool to_receive) {
    std::vector<pollfd> fds{{waker->fd(), POLLIN, 0}};
    bool sleep = true;
    if (to_receive) sleep &= link->BeginWait(false, fds);
    if (to_send) sleep &= link->BeginWait(true, fds);
    if (sleep && poll(fds.data(), fds.size(), 20'000) == 0) {
      throw Error(Code::kDeadlineExceeded, "nothing woke the link's thread");
    }
    waker->Clear();
    for (int i = 0; i < to_send + to_receive; ++i) link->EndWait();
  }

  // Sends `out` and fills `in` at the same time, in calls of at most `step` bytes.
  void Swap(Bytes out, MutableBytes in, size_t step = SIZE_MAX) {
    const bool has_sent = !out.empty();
    while (!out.empty() || !in.empty() || (has_sent && !link->Flush())) {
      const Bytes piece = out.first(std::min(step, out.size()));
      const size_t head = std::min<size_t>(piece.size() / 2, 61);
      const size_t sent = piece.empty() ? 0 : link->Send(piece.first(head), piece.subspan(head));
      const size_t got = in.empty() ? 0 : Take(in.first(std::min(step, in.size())));
      out = out.subspan(sent);
      in = in.subspan(got);
      const bool to_send = !out.empty() || (has_sent && !link->Flush());
      if (sent + got == 0 && (to_send || !in.empty())) Wait(to_send, !in.empty());
    }
  }

  // Reads in each of the two ways in turn.
  size_t Take(MutableBytes into) {
    peek = !peek;
    return peek ? link->Link::Read(into) : link->Read(into);
  }

  bool peek = false;
};

inline ConnectionPtr Settled(ConnectionPtr connection) {
  while (!connection->Establish()) connection->Await(false, GiveUpAfter(10s));
  connection->Settle();
  return connection;
}

inline std::pair<ConnectionPtr, ConnectionPtr> MakeConnections(
    bool tls, uint64_t records_per_key = kRecordsPerKey) {
  std::pair<Fd, Fd> sockets = ConnectedSockets();
  const auto connect = [&](Fd& socket, bool calling) {
    return Settled(tls ? MakeTlsConnection(std::move(socket), {}, calling, records_per_key)
                       : MakeCheckedConnection(std::move(socket)));
  };
  auto other = std::async(std::launch::async, [&] { return connect(sockets.second, false); });
  ConnectionPtr caller = connect(sockets.first, true);
  return {std::move(caller), other.get()};
}

inline std::pair<End, End> MakeTlsEnds(uint64_t records_per_key = kRecordsPerKey) {
  auto [caller, called] = MakeConnections(true, records_per_key);
  return {End{std::move(caller)}, End{std::move(called)}};
}

// A striped link, whose further connections the test makes.
struct StripedEnds {
  explicit StripedEnds(bool with_tls = false) : tls(with_tls) {
    auto [first, second] = MakeConnections(tls);
    caller.link = MakeStripedLink(std::move(first), at_caller, [this] { ++requests; });
    called.link = MakeStripedLink(std::move(second), at_called, nullptr);
  }

  // Returns the caller's wire.
  std::shared_ptr<Wire> Connect(int index) {
    auto [first, second] = MakeConnections(tls);
    const std::shared_ptr<Wire> wire = first->wire();
    at_caller->Add(index, {std::move(first)});
    at_called->Add(index, {std::move(second)});
    return wire;
  }

  const bool tls;
  const std::shared_ptr<Arrivals> at_caller = std::make_shared<Arrivals>(),
                                  at_called = std::make_shared<Arrivals>();
  End caller, called;
  int requests = 0;
};

inline std::unique_ptr<Link> MakeNetworkLink(Transport transport, Fd socket) {
  ConnectionPtr connection = Settled(MakeCheckedConnection(std::move(socket)));
  if (transport == Transport::kTcp) return connection;
  return OpenTestPort()->Connect(connection, GiveUpAfter(30s));
}

inline std::pair<End, End> MakeEnds(Transport transport) {
  End a, b;
  if (transport == Transport::kLocal) {
    std::tie(a.link, b.link) = MakeLocalLinks(a.waker, b.waker);
  } else if (transport == Transport::kShm) {
    auto [first, second] = SocketPair();
    a.link = OfferShmLink(std::move(first));
    b.link = AcceptShmLink(std::move(second), GiveUpAfter(10s));
  } else {
    std::pair<Fd, Fd> sockets = ConnectedSockets();
    const auto connect = [&](Fd& socket) { return MakeNetworkLink(transport, std::move(socket)); };
    auto other = std::async(std::launch::async, [&] { return connect(sockets.second); });
    a.link = connect(sockets.first);
    b.link = other.get();
  }
  return {std::move(a), std::move(b)};
}

}  // namespace weft::test
