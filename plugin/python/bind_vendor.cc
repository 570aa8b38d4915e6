#include "device/pjrt/interposer.h"
#include "device/pjrt/pjrt_device.h"
#include "python/bindings.h"
#include "runtime/library.h"

namespace weft::python {
namespace {

struct PluginHandle {
  Plugin* plugin;
};

struct VendorHandle : DeviceHandle {
  PjrtDevice& vendor() const { return static_cast<PjrtDevice&>(*device); }
};

}  // namespace

void BindVendor(nb::module_& module) {
  nb::enum_<Gate::Threads>(module, "Threads")
      .value("one", Gate::Threads::kOne)
      .value("serial", Gate::Threads::kSerial)
      .value("any", Gate::Threads::kAny);

  module.def("want_loaded_executable", [](bool wanted) { Interposer::wants_loaded = wanted; });

  nb::class_<PluginHandle>(module, "Plugin")
      .def("__init__",
           [](PluginHandle* self, const std::string& path, Gate::Threads threads) {
             new (self) PluginHandle{&Plugin::Open(path, threads, WaitWithoutGil)};
           })
      .def_prop_ro("table",
                   [](const PluginHandle& self) {
                     return nb::capsule(self.plugin->table_for_jaxlib(), "pjrt_c_api");
                   })
      .def_prop_ro(
          "address",
          [](const PluginHandle& self) { return reinterpret_cast<uintptr_t>(&self.plugin->api()); })
      .def("attributes", [](const PluginHandle& self, int own_id) {
        return PjrtDevice::AttributesOf(*self.plugin, own_id);
      });

  nb::class_<LibraryHandle>(module, "Library")
      .def("__init__",
           [](LibraryHandle* self, uintptr_t table) {
             new (self) LibraryHandle{
                 std::make_shared<Library>(reinterpret_cast<const weft_collectives*>(table))};
           })
      .def_prop_ro("one_host",
                   [](const LibraryHandle& self) { return self.library->table().one_host; })
      .def("supports",
           [](const LibraryHandle& self, OpKind kind, Reducer reducer, int type) {
             return self.library->table().supports(static_cast<weft_kind>(kind),
                                                   static_cast<weft_reducer>(reducer), type);
           })
      .def(
          "close",
          [](const LibraryHandle& self, const NodeHandle& node, Duration limit) {
            // Communicators of an earlier membership may have ranks that are gone.
            self.library->Close(node.node()->topology().recoverable() ||
                                    node.node()->membership().failure().has_value(),
                                limit);
          },
          WithoutGil());

  nb::class_<ArrayHandle>(module, "Array").def_prop_ro("type", [](const ArrayHandle& self) {
    return std::pair(static_cast<int>(self.array->shape->type), self.array->shape->dims);
  });

  nb::class_<VendorHandle, DeviceHandle>(module, "VendorDevice")
      .def("__init__",
           [](VendorHandle* self, const PluginHandle& plugin) {
             new (self) VendorHandle{{std::make_shared<PjrtDevice>(*plugin.plugin)}};
           })
      .def("add", [](const VendorHandle& self, int device, int own_id,
                     const std::string& where) { self.vendor().Add(device, own_id, where); })
      .def("load",
           [](const VendorHandle& self, int device, uintptr_t address, nb::object owner,
              const std::string& name, nb::handle results) {
             return ExecutableHandle{self.vendor().Load(
                 device, reinterpret_cast<PJRT_LoadedExecutable*>(address),
                 std::make_shared<Held>(std::move(owner)), name, ToShapes(results))};
           })
      .def("lend",
           [](const VendorHandle& self, const ArrayHandle& array, nb::callable put) {
             nb::object made;
             self.vendor().Lend(array.array, [&] { made = put(); });
             return made;
           })
      .def("borrow", [](const VendorHandle& self, int device, nb::handle shape, nb::callable ask) {
        return ArrayHandle{self.vendor().Borrow(device, ToShape(shape), [&] { ask(); })};
      });
}

}  // namespace weft::python
