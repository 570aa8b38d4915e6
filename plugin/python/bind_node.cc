#include <stdlib.h>
#include <unistd.h>

#include "base/thread.h"
#include "python/bindings.h"
#include "transport/rdma.h"

namespace weft::python {
namespace {

// After a failure, how long process 0 gives the others to exit by themselves.
constexpr Duration kLinger = 3s;
// After a clean job they are only finalizing their interpreters, which a crowded machine slows.
constexpr Duration kCleanLinger = 60s;

// What a process opens before it joins, since it must tell the others.
struct Endpoint {
  std::unique_ptr<Switchboard> switchboard;
  std::shared_ptr<RdmaPort> rdma;
};

Keys ToKeys(const nb::bytes& bytes) {
  Keys keys;
  if (bytes.size() != sizeof(keys)) throw Error(Code::kInvalidArgument, "keys are 64 bytes");
  std::memcpy(&keys, bytes.c_str(), sizeof(keys));
  return keys;
}

struct Departure {
  std::shared_ptr<Node> node;
  pid_t pid;
};

// Runs after Python has been finalized, which is the first moment that the exit status is known.
void Depart(int status, void* raw) {
  const auto& [node, pid] = *static_cast<Departure*>(raw);
  if (getpid() != pid) return;
  const Topology& topology = node->topology();
  if (status != 0) {
    node->job().Fail(Error(Code::kAborted, topology.DescribeProcess(topology.self()),
                           " exited with status ", status, ". See its log."));
  }
  const Job::Ending ending = node->job().WaitForEnding(node->timeout());
  const bool clean = ending != Job::Ending::kFailed && ending != Job::Ending::kRunning;
  node->Linger(clean ? kCleanLinger : kLinger);
}

}  // namespace

void BindNode(nb::module_& module) {
  module.attr("PROTOCOL_VERSION") = kProtocolVersion;
  module.def("describe_rdma_ports", &DescribeRdmaPorts);
  module.def("query_status",
             [](const std::string& address, int port, const nb::bytes& secret, Duration limit) {
               const Keys keys = ToKeys(secret);
               std::string status;
               {
                 nb::gil_scoped_release released;
                 status = QueryStatus(address, port, keys, limit);
               }
               return nb::bytes(status.data(), status.size());
             });

  nb::class_<Endpoint>(module, "Endpoint")
      .def(nb::init<>())
      .def("listen",
           [](Endpoint& self, const std::string& address, int first_port, int last_port,
              const std::string& unix_name) {
             self.switchboard =
                 std::make_unique<Switchboard>(address, first_port, last_port, unix_name);
             return self.switchboard->port();
           })
      .def("open_rdma", [](Endpoint& self, const std::string& choice, const std::string& address) {
        return (self.rdma = OpenRdmaPort(choice, address))->name();
      });

  nb::class_<Process>(module, "Process")
      .def("__init__", [](Process* self, std::string host, std::string address, int port,
                          std::string unix_name, int machine, bool has_rdma, int num_devices) {
        new (self) Process{host, address, port, unix_name, machine, has_rdma, num_devices};
      });

  nb::enum_<Transport>(module, "Transport")
      .value("shm", Transport::kShm)
      .value("tcp", Transport::kTcp)
      .value("rdma", Transport::kRdma);

  nb::enum_<Job::Ending>(module, "Ending")
      .value("RUNNING", Job::Ending::kRunning)
      .value("FAILED", Job::Ending::kFailed)
      .value("ALL_LEFT", Job::Ending::kAllLeft)
      .value("ALL_LEFT_EXPLICITLY", Job::Ending::kAllLeftExplicitly);

  nb::class_<NodeHandle>(module, "Node")
      .def(
          "__init__",
          [](NodeHandle* self, std::vector<Process> processes, int index, Endpoint& endpoint,
             const nb::bytes& keys, std::optional<Transport> forced, Duration timeout) {
            const Fabric::Options options{ToKeys(keys), forced, endpoint.rdma};
            nb::gil_scoped_release released;
            new (self) NodeHandle{std::make_shared<Node>(Topology(std::move(processes), index),
                                                         std::move(endpoint.switchboard), options,
                                                         timeout)};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("describe", [](const NodeHandle& self,
                          int device) { return self.node->topology().DescribeDevice(device); })
      .def("status",
           [](const NodeHandle& self) {
             const std::string status = self.node->Status();
             return nb::bytes(status.data(), status.size());
           })
      .def("fail",
           [](const NodeHandle& self, const std::string& what) {
             const Topology& topology = self.node->topology();
             self.node->job().Fail(
                 Error(Code::kAborted, topology.DescribeProcess(topology.self()), " ", what));
           })
      .def("leave", [](const NodeHandle& self, bool explicitly) { self.node->Leave(explicitly); })
      .def(
          "wait_for_ending",
          [](const NodeHandle& self, Duration limit) {
            return self.node->job().WaitForEnding(limit);
          },
          WithoutGil())
      .def(
          "linger", [](const NodeHandle& self) { self.node->Linger(kLinger); }, WithoutGil())
      .def("depart_at_exit",
           [](const NodeHandle& self) { on_exit(Depart, new Departure{self.node, getpid()}); })
      // Calls `callback` on a new thread if process 0 is about to exit after a failure.
      .def("on_closing", [](const NodeHandle& self, nb::object callback) {
        StartThread("weft-closing", [node = self.node,
                                     held = std::make_shared<Held>(std::move(callback))] {
          if (!node->job().WaitForClosing()) return;
          try {
            WithGil([&] { held->get()(); });
          } catch (const Error&) {
            // Python is already on its way out.
          }
        }).detach();
      });
}

}  // namespace weft::python
