// Chooses a transport for each pair of devices, and opens their link on first use.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <tuple>

#include "transport/link.h"
#include "transport/listener.h"
#include "transport/rdma.h"
#include "transport/topology.h"

namespace weft {

// One end of a link. A pair of devices has a separate link for each lane.
struct Route {
  int local;
  int remote;
  int lane;
  auto operator<=>(const Route&) const = default;
};

class Fabric {
 public:
  struct Options {
    Keys keys;
    std::optional<Transport> forced;  // Between processes. Unset: the best for each pair.
    std::shared_ptr<RdmaPort> rdma;
  };

  // A blocked port is reported by the time that a collective's `timeout` is up.
  Fabric(const Topology& topology, Options options, Duration timeout);

  // The waker of the thread that drives a local device's lane.
  std::shared_ptr<Waker> WakerOf(int device, int lane);
  void WakeAll();

  // Devices with the same number reach each other through memory.
  int Neighbourhood(int device) const;

  // The route's link, once. The lower device id calls the higher, which gets null until the call
  // has come, and is then woken. Throws LinkError if the peer can't be reached.
  std::unique_ptr<Link> Open(Route route, const DeadlineCheck& check_deadline);

  // Takes a kLink connection from the listener.
  void Answer(const Hello& hello, Fd socket);

  // Connects to another process's listener.
  Fd CallProcess(int process, Hello hello, const DeadlineCheck& check_deadline) const;

 private:
  Transport Choose(int process) const;
  std::unique_ptr<Link> SetUp(int process, Transport transport, Fd socket, bool calling,
                              const DeadlineCheck& check_deadline);
  void Deliver(Route route, std::unique_ptr<Link> link, std::optional<Error> error);

  const Topology& topology_;
  const Options options_;
  const Duration connect_limit_;
  std::atomic<bool> explained_fallback_{false};

  std::mutex mutex_;
  std::map<std::pair<int, int>, std::shared_ptr<Waker>> wakers_;
  std::map<Route, std::pair<std::unique_ptr<Link>, std::optional<Error>>> arrived_;
};

}  // namespace weft
