#include "transport/fabric.h"

#include "base/log.h"
#include "transport/shm/ring_link.h"
#include "transport/tcp/tcp_link.h"

namespace weft {
namespace {

// A port that drops packets is reported after this long.
constexpr Duration kConnectLimit = 20s;
// Enough for TCP to send a lost first packet again.
constexpr Duration kShortestConnectLimit = 2s;
// The most time that answering one call may hold up the others.
constexpr Duration kSetUpLimit = 30s;

}  // namespace

Fabric::Fabric(const Topology& topology, Options options, Duration timeout)
    : topology_(topology),
      options_(std::move(options)),
      connect_limit_(std::clamp(timeout, kShortestConnectLimit, kConnectLimit)) {}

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
  if (options_.forced) return *options_.forced;
  const Process& peer = topology_.process(process);
  if (peer.machine == topology_.process(topology_.self()).machine) return Transport::kShm;
  return options_.rdma && peer.has_rdma ? Transport::kRdma : Transport::kTcp;
}

std::unique_ptr<Link> Fabric::Open(Route route, const DeadlineCheck& check_deadline) {
  if (route.local > route.remote) {
    std::lock_guard lock(mutex_);
    const auto found = arrived_.find(route);
    if (found == arrived_.end()) return nullptr;
    auto& [link, error] = found->second;
    if (error) throw *error;
    return std::move(link);
  }
  const int process = topology_.owner(route.remote);
  const Transport transport = Choose(process);
  if (transport == Transport::kLocal) {
    auto [mine, theirs] =
        MakeLocalLinks(WakerOf(route.local, route.lane), WakerOf(route.remote, route.lane));
    Deliver({route.remote, route.local, route.lane}, std::move(theirs), std::nullopt);
    return std::move(mine);
  }
  const Hello hello{.transport = transport,
                    .from = static_cast<int16_t>(route.local),
                    .to = static_cast<int16_t>(route.remote),
                    .lane = route.lane};
  std::unique_ptr<Link> link =
      SetUp(process, transport, CallProcess(process, hello, check_deadline), true, check_deadline);
  Log(LogLevel::kInfo, "device ", route.local, " reaches ", topology_.DescribeDevice(route.remote),
      " over ", Name(link->transport()));
  return link;
}

Fd Fabric::CallProcess(int process, Hello hello, const DeadlineCheck& check_deadline) const {
  hello.epoch = topology_.epoch();
  const Process& peer = topology_.process(process);
  const auto connect = [&] {
    if (hello.transport == Transport::kShm) return ConnectUnix(peer.unix_name, check_deadline);
    const DeadlineCheck limit = GiveUpAfter(connect_limit_);
    try {
      return ConnectTcp(peer.address, peer.port, [&] { check_deadline(), limit(); });
    } catch (const LinkError& error) {
      throw LinkError(error.kind(), error.what(), " on port ", peer.port, " of ", peer.address,
                      ". If a firewall is in the way, open a range of ports and give it as "
                      "WEFT_PORTS; if that is the wrong network, set WEFT_INTERFACE");
    }
  };
  return Call(connect, hello, options_.keys, check_deadline);
}

void Fabric::Answer(const Hello& hello, Fd socket) {
  if (!topology_.is_local(hello.to) || !topology_.has_device(hello.from)) {
    throw Error(Code::kInvalidArgument, "a call from device ", hello.from, " to device ", hello.to);
  }
  const Route route{hello.to, hello.from, hello.lane};
  const int process = topology_.owner(hello.from);
  try {
    Deliver(route,
            SetUp(process, hello.transport, std::move(socket), false, GiveUpAfter(kSetUpLimit)),
            std::nullopt);
  } catch (const LinkError& error) {
    Deliver(route, nullptr,
            Error(error.code(), topology_.DescribeProcess(process), " ", error.what()));
  } catch (const Error& error) {
    Deliver(route, nullptr, error);
  }
}

std::unique_ptr<Link> Fabric::SetUp(int process, Transport transport, Fd socket, bool calling,
                                    const DeadlineCheck& check_deadline) {
  if (transport == Transport::kShm) {
    return calling ? AcceptShmLink(std::move(socket), check_deadline)
                   : OfferShmLink(std::move(socket));
  }
  if (transport == Transport::kRdma) {
    if (!options_.rdma)
      throw LinkError(LinkError::Kind::kProtocol,
                      "asked for RDMA, which this process does not have");
    try {
      return options_.rdma->Connect(socket, check_deadline);
    } catch (const RdmaUnavailable& error) {
      const std::string why =
          Cat("RDMA to ", topology_.DescribeProcess(process), " does not work: ", error.what());
      if (options_.forced) throw Error(Code::kUnavailable, why);
      if (!explained_fallback_.exchange(true)) Log(LogLevel::kWarning, "using TCP, since ", why);
    }
  }
  return MakeTcpLink(std::move(socket));
}

void Fabric::Deliver(Route route, std::unique_ptr<Link> link, std::optional<Error> error) {
  {
    std::lock_guard lock(mutex_);
    arrived_.try_emplace(route, std::move(link), std::move(error));
  }
  WakerOf(route.local, route.lane)->Wake();
}

}  // namespace weft
