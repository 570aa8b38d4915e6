#include "transport/fabric.h"

#include "base/log.h"
#include "transport/shm/memory_links.h"

namespace weft {
namespace {

// A port that drops packets is reported after this long.
constexpr Duration kConnectLimit = 20s;
// Enough for TCP to send a lost first packet again.
constexpr Duration kShortestConnectLimit = 2s;
constexpr Duration kCallAgain = 10ms;
// For the answering end of an RDMA link.
constexpr Duration kSetUpLimit = 30s;
// For a link's further connection, which it can do without.
constexpr Duration kStripeLimit = 10s;

}  // namespace

Fabric::Fabric(const Topology& topology, Options options, Duration timeout)
    : topology_(topology),
      options_(std::move(options)),
      connect_limit_(std::clamp(timeout, kShortestConnectLimit, kConnectLimit)),
      resumer_(topology, options_.security, [this](const Hello& hello, const LinkError& error) {
        const std::optional<Route> route = RouteOf(hello);
        if (route && hello.stripe == 0) Deliver(*route, {}, std::make_exception_ptr(error));
      }) {}

Fabric::~Fabric() {
  crew_.Stop();
  resumer_.Stop();
}

std::shared_ptr<Waker> Fabric::WakerOf(int device, int lane) {
  std::lock_guard lock(mutex_);
  std::shared_ptr<Waker>& waker = wakers_[{device, lane}];
  if (!waker) waker = std::make_shared<Waker>();
  return waker;
}

void Fabric::WakeAll() {
  std::lock_guard lock(mutex_);
  for (const auto& [key, waker] : wakers_) {
    if (waker) waker->Wake();
  }
}

int Fabric::Neighbourhood(int device) const {
  const int process = topology_.owner(device);
  const bool shares = options_.forced.value_or(Transport::kShm) == Transport::kShm;
  return shares ? topology_.process(process).home : process;
}

Transport Fabric::Choose(int process) const {
  if (process == topology_.self()) return Transport::kLocal;
  if (options_.forced) {
    if (options_.forced == Transport::kRdma && options_.security.tls) {
      throw Error(Code::kInvalidArgument, "RDMA can't be encrypted");
    }
    return *options_.forced;
  }
  const Process& peer = topology_.process(process);
  if (peer.machine == topology_.process(topology_.self()).machine) return Transport::kShm;
  const bool by_rdma = options_.rdma && peer.has_rdma && !options_.security.tls;
  return by_rdma ? Transport::kRdma : Transport::kTcp;
}

std::unique_ptr<Link> Fabric::Open(Route route, const DeadlineCheck& check_deadline) {
  if (route.local > route.remote) {
    std::lock_guard lock(mutex_);
    const auto found = arrived_.find(route);
    if (found == arrived_.end()) return nullptr;
    auto& [link, error] = found->second;
    if (error) std::rethrow_exception(error);
    return std::move(link);
  }
  const int process = topology_.owner(route.remote);
  const Transport transport = Choose(process);
  if (transport == Transport::kLocal) {
    auto [mine, theirs] =
        MakeLocalLinks(WakerOf(route.local, route.lane), WakerOf(route.remote, route.lane));
    Deliver({route.remote, route.local, route.lane}, std::move(theirs), nullptr);
    return std::move(mine);
  }
  const Hello hello = HelloFor(route, transport);
  std::unique_ptr<Link> link =
      SetUp(route, transport, CallProcess(process, hello, check_deadline), check_deadline);
  Log(LogLevel::kInfo, "device ", route.local, " reaches ", topology_.DescribeDevice(route.remote),
      " over ", Name(link->transport()),
      link->transport() == Transport::kTcp && options_.security.tls ? " with TLS" : "");
  return link;
}

Hello Fabric::HelloFor(Route route, Transport transport) const {
  return {.transport = transport,
          .from = static_cast<int16_t>(route.local),
          .to = static_cast<int16_t>(route.remote),
          .lane = route.lane};
}

ConnectionPtr Fabric::CallProcess(int process, Hello hello, const DeadlineCheck& check_deadline) {
  hello.epoch = topology_.epoch();
  const Process& peer = topology_.process(process);
  const Path path = peer.path(hello.path);
  const auto connect = [&] {
    if (hello.transport == Transport::kShm) return ConnectUnix(peer.unix_name, check_deadline);
    const DeadlineCheck limit = GiveUpAfter(connect_limit_);
    // A firewall may refuse a link for a moment. The hub reports a death meanwhile.
    const Time patience = Clock::now() + (hello.purpose == Purpose::kLink ? kResumeLimit : 0s);
    for (;; check_deadline()) {
      try {
        return ConnectTcp(path.to, peer.port, [&] { check_deadline(), limit(); }, path.from);
      } catch (const LinkError& error) {
        if (error.kind() != LinkError::Kind::kRefused || Clock::now() >= patience) {
          throw LinkError(error.kind(), error.what(), " on port ", peer.port, " of ", path.to,
                          ". If a firewall is in the way, open a range of ports and give it as "
                          "WEFT_PORTS; if that is the wrong network, put the right one first in "
                          "WEFT_INTERFACE");
        }
      }
      std::this_thread::sleep_for(kCallAgain);
    }
  };
  ConnectionPtr connection = Call(connect, hello, options_.security, check_deadline);
  Keep(*connection, hello, process, true);
  return connection;
}

void Fabric::Keep(Connection& connection, const Hello& hello, int process, bool calling) {
  if (hello.transport == Transport::kShm) return;
  // One that has settled says so when it ends, and a lifeline must say nothing.
  if (hello.purpose != Purpose::kLifeline) connection.Settle();
  resumer_.Keep(connection.wire(), hello, process, calling);
}

std::optional<Route> Fabric::RouteOf(const Hello& hello) const {
  if (hello.purpose != Purpose::kLink || !topology_.is_local(hello.to) ||
      !topology_.has_device(hello.from) || hello.from >= hello.to) {
    return std::nullopt;
  }
  return Route{hello.to, hello.from, hello.lane};
}

void Fabric::Answer(const Hello& hello, ConnectionPtr connection) {
  if (hello.purpose == Purpose::kResume) return resumer_.Answer(std::move(connection));
  if (hello.purpose == Purpose::kLifeline) return Adopt(*connection, hello);
  const std::optional<Route> route = RouteOf(hello);
  if (!route) {
    throw Error(Code::kInvalidArgument, "a call from device ", hello.from, " to device ", hello.to);
  }
  Keep(*connection, hello, topology_.owner(hello.from), false);
  if (hello.stripe != 0) return AddStripe(*route, hello, std::move(connection));
  if (hello.transport != Transport::kRdma) {
    return SetUpAnswered(*route, hello.transport, std::move(connection));
  }
  crew_.Start([=, this, held = std::make_shared<ConnectionPtr>(std::move(connection))] {
    SetUpAnswered(*route, Transport::kRdma, std::move(*held));
  });
}

void Fabric::SetUpAnswered(Route route, Transport transport, ConnectionPtr connection) {
  const DeadlineCheck limit = GiveUpAfter(kSetUpLimit);
  const auto check_deadline = [&] { crew_.CheckRunning(), limit(); };
  try {
    Deliver(route, SetUp(route, transport, std::move(connection), check_deadline), nullptr);
  } catch (...) {
    Deliver(route, nullptr, std::current_exception());
  }
}

std::unique_ptr<Link> Fabric::SetUp(Route route, Transport transport, ConnectionPtr connection,
                                    const DeadlineCheck& check_deadline) {
  if (transport == Transport::kShm) {
    Fd socket = connection->wire()->Release();
    return route.local < route.remote ? AcceptShmLink(std::move(socket), check_deadline)
                                      : OfferShmLink(std::move(socket));
  }
  connection->wire()->SetWaker(WakerOf(route.local, route.lane));
  if (transport == Transport::kRdma) {
    if (!options_.rdma)
      throw LinkError(LinkError::Kind::kProtocol,
                      "asked for RDMA, which this process does not have");
    try {
      return options_.rdma->Connect(connection, check_deadline);
    } catch (const RdmaUnavailable& error) {
      const std::string why =
          Cat("RDMA to ", topology_.DescribeProcess(topology_.owner(route.remote)),
              " does not work: ", error.what());
      if (options_.forced) throw Error(Code::kUnavailable, why);
      if (!explained_fallback_.exchange(true)) Log(LogLevel::kWarning, "using TCP, since ", why);
    }
  }
  if (!options_.checksum) connection->SkipChecksums();
  if (topology_.process(topology_.owner(route.remote)).connections == 1) return connection;
  std::function<void()> call_others;
  if (route.local < route.remote) {
    call_others = [=, this] {
      try {
        crew_.Start([=, this] { CallStripes(route); });
      } catch (const std::system_error&) {
        // There is no thread to be had, and one connection will do.
      }
    };
  }
  return MakeStripedLink(std::move(connection), ArrivalsOf(route), std::move(call_others));
}

std::shared_ptr<Arrivals> Fabric::ArrivalsOf(Route route) {
  std::lock_guard lock(mutex_);
  std::shared_ptr<Arrivals>& arrivals = stripes_[route];
  if (!arrivals) arrivals = std::make_shared<Arrivals>();
  return arrivals;
}

void Fabric::CallStripes(Route route) {
  const int process = topology_.owner(route.remote);
  const Process& peer = topology_.process(process);
  Hello hello = HelloFor(route, Transport::kTcp);
  const auto call = [&](int path) {
    hello.path = path;
    const DeadlineCheck limit = GiveUpAfter(kStripeLimit);
    return CallProcess(process, hello, [&] { crew_.CheckRunning(), limit(); });
  };
  for (hello.stripe = 1; hello.stripe < peer.connections; ++hello.stripe) {
    int path = hello.stripe % std::max<size_t>(peer.paths.size(), 1);
    if (std::lock_guard lock(mutex_); closed_paths_.contains({process, path})) path = 0;
    ConnectionPtr connection;
    try {
      connection = call(path);
    } catch (const LinkError& error) {
      if (path == 0) throw;
      connection = call(0);  // If this fails too, the path is not to blame.
      Log(explained_closed_path_.exchange(true) ? LogLevel::kInfo : LogLevel::kWarning,
          "not using the network ", peer.path(path).Describe(), ", since ",
          topology_.DescribeProcess(process), " ", error.what(), ".");
      std::lock_guard lock(mutex_);
      closed_paths_.insert({process, path});
    }
    AddStripe(route, hello, std::move(connection));
  }
  Log(LogLevel::kInfo, "device ", route.local, " has ", peer.connections, " connections to ",
      topology_.DescribeDevice(route.remote));
}

void Fabric::AddStripe(Route route, const Hello& hello, ConnectionPtr connection) {
  connection->wire()->SetWaker(WakerOf(route.local, route.lane));
  if (!options_.checksum) connection->SkipChecksums();
  const Path path = topology_.process(topology_.owner(route.remote)).path(hello.path);
  ArrivalsOf(route)->Add(hello.stripe,
                         {std::move(connection), hello.path == 0 ? "" : path.Describe()});
}

void Fabric::Deliver(Route route, std::unique_ptr<Link> link, std::exception_ptr error) {
  {
    std::lock_guard lock(mutex_);
    arrived_.try_emplace(route, std::move(link), std::move(error));
  }
  WakerOf(route.local, route.lane)->Wake();
}

}  // namespace weft
