#include <nanobind/ndarray.h>

#include "python/bindings.h"
#include "runtime/ffi.h"

namespace weft::python {
namespace {

using Input = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Collectives that Python runs, within the launch whose turn it is on the device.
class Table {
 public:
  Table(const NodeHandle& handle, int device, nb::list roles) : handle_(handle), device_(device) {
    Groups groups;
    for (const nb::handle role : roles) {
      operations_.push_back(ToOperation(role, operations_.size(), *handle.node(), device, groups));
    }
  }

  void Run(size_t index, const std::vector<Input>& in, const std::vector<Output>& out) const {
    std::vector<Bytes> inputs;
    std::vector<MutableBytes> outputs;
    for (const Input& array : in)
      inputs.push_back(std::as_bytes(std::span(array.data(), array.size())));
    for (const Output& array : out) {
      outputs.push_back(std::as_writable_bytes(std::span(array.data(), array.size())));
    }
    nb::gil_scoped_release released;
    handle_.node()->engine(device_).Run(operations_.at(index), inputs, outputs);
  }

  // `is_over` lets go of the GIL while it waits, for at most so many seconds.
  void Wait(size_t index, const nb::callable& is_over) const {
    handle_.node()->engine(device_).Await(operations_.at(index), [&](Duration limit) {
      return nb::cast<bool>(is_over(std::chrono::duration<double>(limit).count()));
    });
  }

 private:
  const NodeHandle handle_;
  const int device_;
  std::vector<Operation> operations_;
};

}  // namespace

Operation ToOperation(nb::handle role, uint32_t index, const Node& node, int device,
                      Groups& groups) {
  Operation operation{.kind = nb::cast<OpKind>(role.attr("kind")),
                      .reducer = nb::cast<Reducer>(role.attr("reducer")),
                      .dtype = nb::cast<DType>(role.attr("dtype")),
                      .index = index,
                      .label = nb::cast<std::string>(role.attr("label")),
                      .source = nb::cast<int>(role.attr("source")),
                      .target = nb::cast<int>(role.attr("target")),
                      .row_bytes = nb::cast<size_t>(role.attr("row_bytes"))};
  const auto devices = nb::cast<std::vector<int>>(role.attr("group"));
  const bool by_library = nb::cast<bool>(role.attr("by_library"));
  if ((operation.kind == OpKind::kPermute && !by_library) || devices.empty()) return operation;
  std::shared_ptr<const Group>& group = groups[devices];
  if (!group) group = std::make_shared<Group>(devices, device, node.fabric());
  operation.group = group;
  return operation;
}

void BindCollectives(nb::module_& module) {
  module.def("collective_handler", [] { return nb::capsule(CollectiveHandler()); });
  module.def("background_handler", [] { return nb::capsule(BackgroundHandler()); });
  module.def("wait_handler", [] { return nb::capsule(WaitHandler()); });
  module.def("unreachable_handler", [] { return nb::capsule(UnreachableHandler()); });

  nb::enum_<OpKind> kinds(module, "OpKind");
  for (int i = 0; i <= static_cast<int>(OpKind::kBarrier); ++i) {
    kinds.value(Name(static_cast<OpKind>(i)), static_cast<OpKind>(i));
  }
  nb::enum_<Reducer> reducers(module, "Reducer");
  int number = 0;
  for (const char* name : {"none", "sum", "product", "min", "max", "and", "or", "xor"}) {
    reducers.value(name, static_cast<Reducer>(number++));
  }
  nb::enum_<DType> dtypes(module, "DType");
  number = 0;
  for (const char* name : {"bytes", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "f32",
                           "f64", "c64", "c128"}) {
    dtypes.value(name, static_cast<DType>(number++));
  }

  nb::class_<Table>(module, "CollectiveTable")
      .def(nb::init<const NodeHandle&, int, nb::list>())
      .def("run", &Table::Run)
      .def("wait", &Table::Wait);
}

}  // namespace weft::python
