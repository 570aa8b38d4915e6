#include "tests/cluster.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <numeric>
#include <thread>

#include "transport/tls.h"

namespace weft::test {
namespace {

std::string Setting(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : fallback;
}

}  // namespace

Transport Network() {
  return Setting("WEFT_TEST_TRANSPORT", "tcp") == "rdma" ? Transport::kRdma : Transport::kTcp;
}

std::string TestAddress() { return Setting("WEFT_TEST_ADDRESS", "127.0.0.1"); }

std::shared_ptr<RdmaPort> OpenTestPort() {
  return Network() == Transport::kRdma ? OpenRdmaPort({}, TestAddress()) : nullptr;
}

Security TestSecurity(bool tls) {
  Security security{.tls = tls};
  security.keys.call.fill(std::byte{0x5a});
  security.keys.answer.fill(std::byte{0xc3});
  return security;
}

bool HasTls() {
  static const bool has = [] {
    const std::string problem = ErrorOf(LoadTls);
    WARN_MESSAGE(problem.empty(), "skipping the tests of TLS: ", problem);
    return problem.empty();
  }();
  return has;
}

void SendRaw(const Fd& socket, Bytes data) {
  REQUIRE_EQ(SendSome(socket, {&data, 1}), data.size());
}

std::vector<std::byte> ReceiveToEnd(const Fd& socket) {
  std::vector<std::byte> all;
  for (const DeadlineCheck check = GiveUpAfter(10s);; std::this_thread::sleep_for(1ms), check()) {
    try {
      std::byte piece[4096];
      all.insert(all.end(), piece, piece + ReceiveSome(socket, piece));
    } catch (const LinkError&) {
      return all;
    }
  }
}

std::pair<Fd, Fd> ConnectedSockets() {
  const Fd listener = ListenTcp(TestAddress(), 0, 0);
  Fd caller = ConnectTcp(TestAddress(), LocalPort(listener), GiveUpAfter(10s));
  pollfd entry{listener.get(), POLLIN, 0};
  poll(&entry, 1, 10'000);
  Fd called(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK), "a socket");
  TuneTcp(called);
  return {std::move(caller), std::move(called)};
}

Cluster::Cluster(const Layout& layout, const ClusterOptions& options) {
  static int names = 0;
  std::vector<Process> processes;
  std::vector<std::unique_ptr<Listener>> listeners;
  std::vector<std::shared_ptr<RdmaPort>> ports;
  for (int host = 0; host < std::ssize(layout); ++host) {
    for (const int devices : layout[host]) {
      const std::string name = Cat("weft-test-", getpid(), "-", names++);
      listeners.push_back(std::make_unique<Listener>(TestAddress(), 0, 0, name));
      ports.push_back(options.rdma(processes.size()));
      int port = listeners.back()->port();
      if (options.relays) {
        port = relays_.emplace_back(std::make_unique<Relay>(TestAddress(), port))->port();
      }
      processes.push_back(
          {Cat("host-", host), TestAddress(), port, name, host, ports.back() != nullptr, devices});
      processes.back().connections = options.connections;
    }
  }
  if (processes.size() == 1) listeners[0].reset();
  for (size_t i = 0; i < processes.size(); ++i) {
    nodes_.push_back(std::make_shared<Node>(
        Topology(processes, i), std::move(listeners[i]),
        Fabric::Options{TestSecurity(options.tls), options.forced, ports[i]}, options.timeout));
  }
}

Cluster::~Cluster() {
  while (!nodes_.empty()) nodes_.pop_back();  // Process 0 goes last, as in a real job.
}

std::vector<int> Cluster::devices() const {
  std::vector<int> all(topology().num_devices());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

std::vector<LinkStatus> Cluster::LinksOf(int device) {
  return NodeOf(device).engine(device).Status().links;
}

std::vector<std::string> Cluster::OnEach(const std::vector<int>& devices,
                                         const std::function<void(Engine&)>& body) {
  std::vector<std::string> errors(devices.size());
  std::vector<std::jthread> threads;
  for (size_t i = 0; i < devices.size(); ++i) {
    threads.emplace_back(
        [&, i] { errors[i] = ErrorOf([&] { body(NodeOf(devices[i]).engine(devices[i])); }); });
  }
  threads.clear();
  return errors;
}

void Cluster::InLaunch(Engine& engine, const std::vector<int>& devices, uint64_t program,
                       const std::function<void()>& body) {
  test::InLaunch(NodeOf(engine.device()), engine.device(), devices, program, body);
}

std::vector<std::string> Cluster::Launch(const std::vector<int>& devices,
                                         const std::function<void(Engine&)>& body) {
  return OnEach(devices,
                [&](Engine& engine) { InLaunch(engine, devices, 1, [&] { body(engine); }); });
}

std::shared_ptr<const Clique> MakeClique(std::vector<int> devices) {
  static std::mutex mutex;
  static std::map<std::vector<int>, uint64_t> ids;
  std::ranges::sort(devices);
  std::lock_guard lock(mutex);
  return std::make_shared<Clique>(
      Clique{devices, ids.try_emplace(devices, ids.size() + 1).first->second});
}

void InLaunch(Node& node, int device, const std::vector<int>& devices, uint64_t program,
              const std::function<void()>& body) {
  DeviceLaunch launch({std::shared_ptr<Node>(), &node}, MakeClique(devices), program, device);
  try {
    launch.engine();
    body();
  } catch (...) {
    launch.End(CurrentError());
    throw;
  }
  launch.End(std::nullopt);
}

std::string ErrorOf(const std::function<void()>& body) {
  try {
    body();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}

void CheckNoErrors(const std::vector<std::string>& errors) {
  for (const std::string& error : errors) CHECK_EQ(error, "");
}

}  // namespace weft::test
