#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/thread.h"
#include "job/diagnosis.h"
#include "python/bindings.h"
#include "transport/rdma.h"
#include "transport/tls.h"

namespace weft::python {
namespace {

// How long process 0 gives the others to exit by themselves, if it fails and if it doesn't.
constexpr Duration kLinger = 3s;
constexpr Duration kCleanLinger = 60s;
// If it has caught the job's failure, the others get this long to reach a collective and do so too.
constexpr Duration kGrace = 6s;
// A process that has finished waits at least this long for others that are still at work.
constexpr Duration kWaitForOthers = 30min;
// How long a program gets to run into the job's failure before it is interrupted.
constexpr Duration kTimeToNotice = 1s;
constexpr Duration kGilLimit = 1s;
constexpr Duration kForever = 24h * 365 * 100;

struct Departure {
  std::shared_ptr<Node> node;
  pid_t pid;
};

volatile sig_atomic_t interrupted = false;

// Returns false if the others are still running. The hub can't report its own silence.
bool WaitForOthers(Node& node) {
  constexpr Duration kStep = 250ms;
  Duration silent{};
  for (Duration waited{}; waited < std::max(node.timeout(), kWaitForOthers); waited += kStep) {
    if (node.membership().WaitForEnding(kStep) != Membership::Ending::kRunning) return true;
    if (interrupted) break;
    silent = node.membership().HubIsSilent() ? silent + kStep : Duration();
    if (silent > node.timeout()) {
      Log(LogLevel::kError, DescribeSilence(node.topology(), 0));
      break;
    }
  }
  return false;
}

// Runs after Python has been finalized, which is the first moment that the exit status is known.
void Depart(int status, void* raw) {
  const auto& [node, pid] = *static_cast<Departure*>(raw);
  if (getpid() != pid) return;
  const Topology& topology = node->topology();
  const std::string self = topology.DescribeProcess(topology.self());
  Membership& membership = node->membership();
  if (status != 0) {
    membership.Fail(Error(Code::kAborted, self, " exited with status ", status, ". See its log."));
  }
  // Ctrl-C must not end this process before it has told the others.
  const auto on_ctrl_c = signal(SIGINT, [](int) { interrupted = true; });
  if (on_ctrl_c == SIG_IGN) signal(SIGINT, SIG_IGN);
  const bool ended = WaitForOthers(*node);
  signal(SIGINT, on_ctrl_c);
  if (interrupted) {
    membership.Fail(Error(Code::kAborted, self, " was interrupted."));
    membership.Close();
  }
  if (ended && status == 0 && !interrupted) {
    node->Linger(kCleanLinger, kGrace);
  } else {
    node->Linger(kLinger);
  }
  if (interrupted) raise(SIGINT);
}

// Python kills a thread that asks for the GIL once it has begun to finalize, so it locks this
// first.
std::mutex ending_program;
bool program_has_ended = false;

// Has Python end the program, or ends it from here if the program won't let go of the GIL.
void EndProgram(const std::shared_ptr<Node>& node, const Held& callback, bool urgent) {
  std::lock_guard lock(ending_program);
  if (program_has_ended) return;
  const auto answered = std::make_shared<std::atomic<bool>>();
  StartThread("weft-closing", [=] {
    std::this_thread::sleep_for(kGilLimit);
    if (*answered) return;
    Log(LogLevel::kError, "exiting, since the job has failed and the program holds the GIL");
    node->Linger({});
    _exit(1);
  }).detach();
  try {
    WithGil([&] {
      *answered = true;
      callback.get()(urgent);
    });
  } catch (const Error&) {
    // The cause has been printed, and JAX will end this process if nothing else does.
  }
}

void FollowClosing(const std::shared_ptr<Node>& node, const Held& callback) {
  using enum Membership::Closing;
  Membership& membership = node->membership();
  if (membership.WaitForClosing(kAsked, kForever) == kNo) return;
  if (membership.WaitForClosing(kUrgent, kTimeToNotice) == kAsked && !membership.ProgramKnows()) {
    EndProgram(node, callback, false);
  }
  if (membership.WaitForClosing(kUrgent, kForever) == kUrgent) EndProgram(node, callback, true);
}

}  // namespace

void BindNode(nb::module_& module) {
  module.attr("PROTOCOL_VERSION") = kProtocolVersion;
  module.def(
      "end_of_program",
      [] {
        std::lock_guard lock(ending_program);
        program_has_ended = true;
      },
      WithoutGil());

  module.def("load_tls", &LoadTls);
  nb::class_<Interface>(module, "Interface").def(nb::init<std::string, std::string>());
  nb::class_<Path>(module, "Path").def(nb::init<Interface, std::string>());
  nb::class_<Endpoint>(module, "Endpoint")
      .def(nb::init<>())
      .def_rw("tls", &Endpoint::tls)
      .def_rw("checksum", &Endpoint::checksum)
      .def("listen",
           [](Endpoint& self, const std::vector<Interface>& interfaces, int first_port,
              int last_port, const std::string& unix_name) {
             self.listener =
                 std::make_unique<Listener>(interfaces, first_port, last_port, unix_name);
             return self.listener->port();
           })
      .def_prop_ro("rdma_reason",
                   [](const Endpoint& self) { return self.rdma ? self.rdma->choice().reason : ""; })
      .def(
          "open_rdma",
          [](Endpoint& self, const std::string& choice, const std::string& address, int local_index,
             uint8_t traffic_class, uint8_t service_level, std::optional<uint16_t> partition_key) {
            const rdma::Options options{choice, traffic_class, service_level, partition_key};
            return (self.rdma = OpenRdmaPort(options, address, local_index))->choice().name();
          },
          nb::arg("choice"), nb::arg("address"), nb::arg("local_index") = 0,
          nb::arg("traffic_class") = 0, nb::arg("service_level") = 0,
          nb::arg("partition_key") = nb::none());

  nb::class_<Process>(module, "Process")
      .def("__init__",
           [](Process* self, std::string host, std::string address, int port, std::string unix_name,
              int machine, bool has_rdma, int num_devices) {
             new (self) Process{host, address, port, unix_name, machine, has_rdma, num_devices};
           })
      .def_rw("paths", &Process::paths)
      .def_rw("connections", &Process::connections)
      .def_rw("home", &Process::home)
      .def_rw("absence", &Process::absence);

  nb::enum_<Transport>(module, "Transport")
      .value("shm", Transport::kShm)
      .value("tcp", Transport::kTcp)
      .value("rdma", Transport::kRdma);

  nb::enum_<Membership::Ending>(module, "Ending")
      .value("RUNNING", Membership::Ending::kRunning)
      .value("FAILED", Membership::Ending::kFailed)
      .value("ALL_LEFT", Membership::Ending::kAllLeft)
      .value("ALL_LEFT_EXPLICITLY", Membership::Ending::kAllLeftExplicitly);

  nb::class_<NodeHandle> node(module, "Node");
  BindRecovery(module, node);
  node.def(
          "__init__",
          [](NodeHandle* self, std::vector<Process> processes, int index, Endpoint& endpoint,
             const nb::bytes& keys, std::optional<Transport> forced, Duration timeout) {
            const Fabric::Options options = ToOptions(endpoint, keys, forced);
            nb::gil_scoped_release released;
            new (self) NodeHandle{std::make_shared<Epochs>(
                std::make_shared<Node>(Topology(std::move(processes), index),
                                       std::move(endpoint.listener), options, timeout))};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("describe", [](const NodeHandle& self,
                          int device) { return self.node()->topology().DescribeDevice(device); })
      .def_prop_ro("machines",
                   [](const NodeHandle& self) {
                     const Topology topology = self.node()->topology();
                     std::vector<int> machines;
                     for (int device = 0; device < topology.num_devices(); ++device) {
                       machines.push_back(topology.process(topology.owner(device)).home);
                     }
                     return machines;
                   })
      .def("status", [](const NodeHandle& self) { return PublicStatus(*self.node()); })
      .def("fail",
           [](const NodeHandle& self, int process, const std::string& what) {
             self.node()->membership().Fail(Error(
                 Code::kAborted, self.node()->topology().DescribeProcess(process), " ", what));
           })
      .def("close", [](const NodeHandle& self) { self.node()->membership().Close(); })
      .def(
          "wait_until_formed",
          [](const NodeHandle& self, Duration limit) {
            return self.node()->membership().WaitUntilFormed(limit);
          },
          WithoutGil())
      .def(
          "disconnect", [](const NodeHandle& self) { self.node()->membership().Disconnect(); },
          WithoutGil())
      .def("leave", [](const NodeHandle& self, bool explicitly) { self.node()->Leave(explicitly); })
      .def(
          "wait_for_ending",
          [](const NodeHandle& self, Duration limit) {
            return self.node()->membership().WaitForEnding(limit);
          },
          WithoutGil())
      .def(
          "linger", [](const NodeHandle& self) { self.node()->Linger(kLinger); }, WithoutGil())
      .def("depart_at_exit",
           [](const NodeHandle& self) { on_exit(Depart, new Departure{self.node(), getpid()}); })
      // Calls `callback(urgent)` on a new thread when this process should exit after a failure.
      .def("on_closing", [](const NodeHandle& self, nb::object callback) {
        StartThread("weft-closing", [node = self.node(),
                                     held = std::make_shared<Held>(std::move(callback))] {
          FollowClosing(node, *held);
        }).detach();
      });
}

}  // namespace weft::python
