#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "job/epochs.h"
#include "python/gil.h"
#include "runtime/client.h"

namespace weft::python {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Stands for whichever node is current.
struct NodeHandle {
  std::shared_ptr<Node> node() const { return epochs->current(); }

  std::shared_ptr<Epochs> epochs;
};

// What a process opens before it joins, since it must tell the others.
struct Endpoint {
  std::unique_ptr<Listener> listener;
  std::shared_ptr<RdmaPort> rdma;
  bool tls = false;
  bool checksum = true;
};

// Python holds plain shared_ptrs. One made by nanobind would take the GIL in its destructor.
struct DeviceHandle {
  std::shared_ptr<Device> device;
};
struct ExecutableHandle {
  ExecutablePtr executable;
};
struct LibraryHandle {
  std::shared_ptr<Library> library;
};
struct ArrayHandle {
  ArrayPtr array;
};

// From a tuple of PJRT's element type, the dimensions, and their order from minor to major.
ShapePtr ToShape(nb::handle tuple);
std::vector<ShapePtr> ToShapes(nb::handle tuples);

// From a jax_plugins.weft.drivers.roles.Role. `groups` has those made so far for the same device.
using Groups = std::map<std::vector<int>, std::shared_ptr<const Group>>;
Operation ToOperation(nb::handle role, uint32_t index, const Node& node, int device,
                      Groups& groups);

// The Compiler that calls a jax_plugins.weft.job.backend.Backend.
std::unique_ptr<Compiler> MakeCompiler(nb::object backend, std::shared_ptr<Epochs> epochs,
                                       std::shared_ptr<Device> device);

inline Keys ToKeys(const nb::bytes& bytes) {
  Keys keys;
  if (bytes.size() != sizeof(keys)) throw Error(Code::kInvalidArgument, "keys are 64 bytes");
  std::memcpy(&keys, bytes.c_str(), sizeof(keys));
  return keys;
}

inline Fabric::Options ToOptions(const Endpoint& endpoint, const nb::bytes& keys,
                                 std::optional<Transport> forced = {}) {
  return {{ToKeys(keys), endpoint.tls}, forced, endpoint.rdma, endpoint.checksum};
}

// Calls `work`, and returns the dumps with `name` in their titles that XLA meanwhile wrote to
// std::cout, where they don't show. No other call may be waiting for that name.
nb::bytes PrintedDumps(const std::string& name, const nb::callable& work);

// The dict that weft.status() returns.
nb::object PublicStatus(const Node& node);

// Joining a job, watching it and leaving it.
void BindNode(nb::module_& module);
// Going on with other members.
void BindRecovery(nb::module_& module, nb::class_<NodeHandle>& node);
// What pjrt_inspect asks: a process's status, its flight record, whom to blame, and this host's
// RDMA ports.
void BindStatus(nb::module_& module);
// Python's stacks, for those who ask.
void BindStacks(nb::module_& module);
// Running collectives on NumPy arrays, and the handlers that programs call.
void BindCollectives(nb::module_& module);
// The built-in driver's Device, and a vendor's.
void BindBuiltin(nb::module_& module);
void BindVendor(nb::module_& module);

}  // namespace weft::python
