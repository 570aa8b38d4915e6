#include <nanobind/stl/set.h>
#include <nanobind/stl/tuple.h>

#include "job/blame.h"
#include "job/codec.h"
#include "job/flight.h"
#include "python/bindings.h"
#include "transport/rdma.h"

namespace weft::python {
namespace {

using CollectiveTuple = std::tuple<uint64_t, uint64_t, uint64_t>;

// Labels and causes may have been cut in the middle of a character.
nb::object ToStr(const std::string& text) {
  PyObject* const decoded = PyUnicode_DecodeUTF8(text.data(), text.size(), "replace");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal(decoded);
}

// A struct becomes a dict, and a vector a list.
template <typename T>
nb::object ToPython(T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    return ToStr(value);
  } else if constexpr (std::is_same_v<T, CollectiveId>) {
    return nb::cast(CollectiveTuple(value.launch.clique, value.launch.number, value.index));
  } else if constexpr (HasFields<T>) {
    nb::dict fields;
    Fields(value, [&](const char* name, auto& field) { fields[name] = ToPython(field); });
    return fields;
  } else if constexpr (requires { value.has_value(); }) {
    return value ? ToPython(*value) : nb::none();
  } else if constexpr (std::ranges::range<T>) {
    nb::list items;
    for (auto& item : value) items.append(ToPython(item));
    return items;
  } else {
    return nb::cast(value);
  }
}

nb::object AskForStatus(const std::string& address, int port, const Security& security,
                        Duration limit, bool with_stacks, nb::handle error_type) {
  NodeStatus status;
  try {
    nb::gil_scoped_release released;
    status = QueryStatus(address, port, security, limit, with_stacks);
  } catch (const Error&) {
    const LinkError error = CurrentLinkError();
    const nb::object raised = error_type(ToStr(error.what()));
    raised.attr("kind") = error.kind();
    PyErr_SetObject(error_type.ptr(), raised.ptr());
    throw nb::python_error();
  }
  return ToPython(status);
}

Chains FollowChains(
    const std::vector<std::tuple<int, CollectiveTuple, std::vector<int32_t>>>& given,
    const std::vector<ProcessState>& states) {
  std::vector<Participant> participants;
  for (const auto& [device, collective, waiting_for] : given) {
    const auto [clique, launch, index] = collective;
    participants.push_back({device, {{clique, launch}, index}, waiting_for});
  }
  return AssignBlame(participants, [&](int device) { return states.at(device); });
}

nb::list DescribeRdmaPorts(const std::string& address) {
  nb::list ports;
  for (const rdma::PortInfo& info : rdma::SurveyPorts()) {
    nb::list gids;
    for (const rdma::GidEntry& entry : info.gids) {
      nb::dict gid;
      gid["index"] = entry.index;
      gid["type"] = entry.type;
      gid["gid"] = rdma::GidText(entry.gid);
      gids.append(gid);
    }
    const std::string problem = rdma::WhyUnusable(info, address);
    nb::dict port;
    port["device"] = ToStr(info.device);
    port["port"] = info.port;
    port["state"] = info.state;
    port["link_layer"] = info.link_layer;
    port["mtu"] = info.mtu;
    port["gids"] = gids;
    port["numa_node"] = info.node < 0 ? nb::none() : nb::cast(info.node);
    nb::list keys;
    for (const uint16_t key : info.partition_keys) {
      if ((key & ~rdma::kFullMember) != 0) keys.append(rdma::PartitionText(key));
    }
    port["partition_keys"] = keys;
    port["problem"] = problem.empty() ? nb::none() : ToStr(problem);
    ports.append(port);
  }
  return ports;
}

}  // namespace

nb::object PublicStatus(const Node& node) {
  NodeStatus status = node.Status();
  nb::object result = ToPython(status);
  for (const nb::handle rank : nb::object(result["ranks"])) nb::del(rank["current"]);
  nb::del(result["stacks"]);
  return result;
}

void BindStatus(nb::module_& module) {
  nb::enum_<LinkError::Kind>(module, "LinkErrorKind")
      .value("CLOSED", LinkError::Kind::kClosed)
      .value("SILENT", LinkError::Kind::kSilent)
      .value("REFUSED", LinkError::Kind::kRefused)
      .value("TIMED_OUT", LinkError::Kind::kTimedOut)
      .value("UNREACHABLE", LinkError::Kind::kUnreachable)
      .value("PROTOCOL", LinkError::Kind::kProtocol)
      .value("OTHER", LinkError::Kind::kOther)
      .value("DAMAGED", LinkError::Kind::kDamaged)
      .value("REJECTED", LinkError::Kind::kRejected)
      .value("BROKEN", LinkError::Kind::kBroken)
      .value("CUT", LinkError::Kind::kCut);
  const nb::handle error_type =
      PyErr_NewException("jax_plugins.weft._native.LinkError", PyExc_RuntimeError, nullptr);
  module.attr("LinkError") = error_type;
  module.def(
      "query_status",
      [error_type](const std::string& address, int port, const nb::bytes& keys, Duration limit,
                   bool tls, bool stacks) {
        return AskForStatus(address, port, {ToKeys(keys), tls}, limit, stacks, error_type);
      },
      nb::arg("address"), nb::arg("port"), nb::arg("keys"), nb::arg("limit"),
      nb::arg("tls") = false, nb::arg("stacks") = false);

  module.def("open_flight_recorder", &OpenFlightRecorder);
  module.def(
      "record_flight",
      [](const NodeHandle& node, std::string note) { RecordFlight(node.epochs, std::move(note)); },
      WithoutGil());
  module.def("read_flight_record", [](int fd, bool has_ended) {
    std::optional<FlightRecord> record = ReadFlightRecord(fd, has_ended);
    return ToPython(record);
  });

  nb::enum_<ProcessState>(module, "ProcessState")
      .value("gone", ProcessState::kGone)
      .value("silent", ProcessState::kSilent)
      .value("failed", ProcessState::kFailed)
      .value("finished", ProcessState::kFinished)
      .value("running", ProcessState::kRunning)
      .value("waiting", ProcessState::kWaiting);
  nb::class_<Chains>(module, "Chains")
      .def_ro("ends", &Chains::ends)
      .def_ro("culprits", &Chains::culprits)
      .def_ro("under_way", &Chains::under_way);
  module.def("assign_blame", &FollowChains);

  module.def("describe_rdma_ports", &DescribeRdmaPorts);
}

}  // namespace weft::python
