// A whole job inside the test's process: a Node for each simulated process, a thread for each
// engine.
//
// Simulated hosts talk over TCP on the loopback address. WEFT_TEST_TRANSPORT=rdma makes that RDMA,
// and WEFT_TEST_ADDRESS gives another address of this machine to use.
#pragma once

#include <doctest/doctest.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "job/device_launch.h"
#include "tests/relay.h"

namespace weft::test {

// ThreadSanitizer makes each byte about fifty times as slow, so the tests move fewer under it.
#ifdef WEFT_THREAD_SANITIZER
inline constexpr bool kBytesAreSlow = true;
#else
inline constexpr bool kBytesAreSlow = false;
#endif

// The transport between simulated hosts.
Transport Network();
std::string TestAddress();
// Null unless Network() is RDMA.
std::shared_ptr<RdmaPort> OpenTestPort();
Security TestSecurity(bool tls = false);
// Whether this build has it. If not, it says so once.
bool HasTls();
// The two ends of a TCP connection.
std::pair<Fd, Fd> ConnectedSockets();
// A stranger's two calls. The second returns at the connection's end, and throws if that is late.
void SendRaw(const Fd& socket, Bytes data);
std::vector<std::byte> ReceiveToEnd(const Fd& socket);

// For each host, the number of devices in each of its processes.
using Layout = std::vector<std::vector<int>>;
inline Layout Hosts(int count, std::vector<int> processes = {1}) {
  return Layout(count, processes);
}

struct ClusterOptions {
  std::optional<Transport> forced;
  Duration timeout = 60s;
  std::function<std::shared_ptr<RdmaPort>(int process)> rdma = [](int) { return OpenTestPort(); };
  bool tls = false;
  bool relays = false;  // One stands in front of each process's port.
  int connections = 1;  // The most that a TCP link has.
};

class Cluster {
 public:
  explicit Cluster(const Layout& layout, const ClusterOptions& options = {});
  ~Cluster();

  const Topology& topology() const { return nodes_[0]->topology(); }
  Node& node(int process) { return *nodes_.at(process); }
  std::shared_ptr<Node> shared_node(int process) { return nodes_.at(process); }
  Relay& relay(int process) { return *relays_.at(process); }
  Node& NodeOf(int device) { return node(topology().owner(device)); }
  std::vector<int> devices() const;
  std::vector<LinkStatus> LinksOf(int device);

  // Runs `body` on a thread for each device. Returns the text of each one's error, or "".
  std::vector<std::string> OnEach(const std::vector<int>& devices,
                                  const std::function<void(Engine&)>& body);
  void InLaunch(Engine& engine, const std::vector<int>& devices, uint64_t program,
                const std::function<void()>& body);
  // Both together: `body` runs inside one launch on those devices.
  std::vector<std::string> Launch(const std::vector<int>& devices,
                                  const std::function<void(Engine&)>& body);

 private:
  std::vector<std::unique_ptr<Relay>> relays_;
  std::vector<std::shared_ptr<Node>> nodes_;
};

std::shared_ptr<const Clique> MakeClique(std::vector<int> devices);

// Runs `body` as a launch of `program`, and passes on what it throws.
void InLaunch(Node& node, int device, const std::vector<int>& devices, uint64_t program,
              const std::function<void()>& body);

// The text of what `body` throws, or "".
std::string ErrorOf(const std::function<void()>& body);

// Fails the test for each error that isn't "".
void CheckNoErrors(const std::vector<std::string>& errors);

}  // namespace weft::test

#define CHECK_MENTIONS(text, part)                                            \
  do {                                                                        \
    const std::string whole_text = (text), wanted_part = (part);              \
    CHECK_MESSAGE((whole_text.find(wanted_part) != std::string::npos),        \
                  weft::Cat("'", whole_text, "' lacks '", wanted_part, "'")); \
  } while (false)
