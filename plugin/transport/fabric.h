// Chooses a transport for each pair of devices, and opens their link on first use.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <tuple>

#include "base/crew.h"
#include "transport/admission.h"
#include "transport/rdma.h"
#include "transport/resumer.h"
#include "transport/tcp/striped.h"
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
    Security security;
    std::optional<Transport> forced;  // Between processes. Unset: the best for each pair.
    std::shared_ptr<RdmaPort> rdma;
    bool checksum = true;  // On the data that this process sends over TCP.
  };

  // A blocked port is reported by the time that a collective's `timeout` is up.
  Fabric(const Topology& topology, Options options, Duration timeout);
  ~Fabric();

  // The waker of the thread that drives a local device's lane.
  std::shared_ptr<Waker> WakerOf(int device, int lane);
  void WakeAll();

  // Devices with the same number reach each other through memory.
  int Neighbourhood(int device) const;
  bool IsLocal(int device) const { return topology_.is_local(device); }

  // The route's link, once. The lower device id calls the higher, which gets null until the call
  // has come, and is then woken. Throws LinkError if the peer can't be reached.
  std::unique_ptr<Link> Open(Route route, const DeadlineCheck& check_deadline);

  // Takes a kLink, kResume or kLifeline connection from the listener. It waits for nothing.
  void Answer(const Hello& hello, ConnectionPtr connection);

  // Connects to another process's listener. Over TCP, the connection is resumed after a reset.
  ConnectionPtr CallProcess(int process, Hello hello, const DeadlineCheck& check_deadline);
  // Does that for a connection that a process, and not a device, has made to this one.
  void Adopt(Connection& connection, const Hello& hello) {
    Keep(connection, hello, hello.from, false);
  }

 private:
  Transport Choose(int process) const;
  void Keep(Connection& connection, const Hello& hello, int process, bool calling);
  std::optional<Route> RouteOf(const Hello& hello) const;
  std::unique_ptr<Link> SetUp(Route route, Transport transport, ConnectionPtr connection,
                              const DeadlineCheck& check_deadline);
  void SetUpAnswered(Route route, Transport transport, ConnectionPtr connection);
  Hello HelloFor(Route route, Transport transport) const;
  std::shared_ptr<Arrivals> ArrivalsOf(Route route);
  // Opens a TCP link's further connections. It waits for the peer.
  void CallStripes(Route route);
  void AddStripe(Route route, const Hello& hello, ConnectionPtr connection);
  void Deliver(Route route, std::unique_ptr<Link> link, std::exception_ptr error);

  const Topology& topology_;
  const Options options_;
  const Duration connect_limit_;
  std::atomic<bool> explained_fallback_{false}, explained_closed_path_{false};

  std::mutex mutex_;
  std::map<std::pair<int, int>, std::shared_ptr<Waker>> wakers_;
  std::map<Route, std::pair<std::unique_ptr<Link>, std::exception_ptr>> arrived_;
  std::map<Route, std::shared_ptr<Arrivals>> stripes_;
  std::set<std::pair<int, int>> closed_paths_;  // A process, and one of the paths to it.

  Resumer resumer_;
  Crew crew_{"weft-set-up"};
};

}  // namespace weft
