// jaxlib reads a plugin's device attributes but has no way to list them. So it gets a copy of the
// vendor's table in which that one call also keeps what it returns.
#include <cstring>
#include <mutex>

#include "pjrt/named_values.h"
#include "python/bindings.h"

namespace weft::python {
namespace {

struct Watched {
  const PJRT_Api* vendor = nullptr;
  std::vector<void*> copy;  // Of whatever size the vendor's table has.
  std::mutex mutex;
  std::map<int, Attributes> attributes;  // By the vendor's device id.
};

Watched& TheWatched() {
  static Watched* const watched = new Watched;
  return *watched;
}

PJRT_Error* KeepAttributes(PJRT_DeviceDescription_Attributes_Args* args) {
  Watched& watched = TheWatched();
  if (PJRT_Error* error = watched.vendor->PJRT_DeviceDescription_Attributes(args)) return error;
  PJRT_DeviceDescription_Id_Args id{PJRT_DeviceDescription_Id_Args_STRUCT_SIZE, nullptr,
                                    args->device_description};
  if (PJRT_Error* error = watched.vendor->PJRT_DeviceDescription_Id(&id)) return error;
  std::lock_guard lock(watched.mutex);
  watched.attributes[id.id] = pjrt::ToAttributes({args->attributes, args->num_attributes});
  return nullptr;
}

nb::capsule Watch(uintptr_t address) {
  const auto* vendor = reinterpret_cast<const PJRT_Api*>(address);
  Watched& watched = TheWatched();
  if (watched.vendor != nullptr) throw Error(Code::kFailedPrecondition, "a process has one driver");
  if (vendor->struct_size <= offsetof(PJRT_Api, PJRT_LoadedExecutable_Execute) ||
      vendor->struct_size > 64 * sizeof(PJRT_Api) || !vendor->PJRT_Client_Create ||
      !vendor->PJRT_DeviceDescription_Attributes || !vendor->PJRT_DeviceDescription_Id) {
    throw Error(Code::kInvalidArgument, "its PJRT_Api lacks calls that JAX needs");
  }
  watched.vendor = vendor;
  watched.copy.resize(vendor->struct_size / sizeof(void*) + sizeof(PJRT_Api));
  std::memcpy(watched.copy.data(), vendor, vendor->struct_size);
  auto* copy = reinterpret_cast<PJRT_Api*>(watched.copy.data());
  copy->PJRT_DeviceDescription_Attributes = KeepAttributes;
  return nb::capsule(copy, "pjrt_c_api");
}

}  // namespace

void BindVendor(nb::module_& module) {
  module.def("watch_plugin", &Watch);
  module.def("device_attributes", [](int id) {
    std::lock_guard lock(TheWatched().mutex);
    return TheWatched().attributes[id];
  });
}

}  // namespace weft::python
