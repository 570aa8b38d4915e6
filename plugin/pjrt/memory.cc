#include "pjrt/objects.h"

namespace weft::pjrt {

PJRT_Memory* LocalMemory(PJRT_Device* device, PJRT_Memory* memory) {
  if (memory == nullptr && device == nullptr) {
    throw Error(Code::kInvalidArgument, "weft: the call names neither a device nor a memory");
  }
  if (memory == nullptr) memory = device->memories.front();
  if (memory->device->local_index < 0) {
    const PJRT_DeviceDescription& description = memory->device->description;
    throw Error(Code::kInvalidArgument, "weft: device ", description.id, " belongs to process ",
                description.process, ", so only that process can use its memory");
  }
  return memory;
}

void AddMemoryCalls(PJRT_Api& api) {
  WEFT_CALL(PJRT_Memory_Id) { args.id = args.memory->id; };
  WEFT_CALL(PJRT_Memory_Kind) {
    const std::string_view name = kMemoryKindNames[static_cast<int>(args.memory->kind)];
    Expose(name, args.kind, args.kind_size);
  };
  WEFT_CALL(PJRT_Memory_Kind_Id) { args.kind_id = static_cast<int>(args.memory->kind); };
  WEFT_CALL(PJRT_Memory_DebugString) {
    Expose(args.memory->text, args.debug_string, args.debug_string_size);
  };
  WEFT_CALL(PJRT_Memory_ToString) {
    Expose(args.memory->text, args.to_string, args.to_string_size);
  };
  WEFT_CALL(PJRT_Memory_AddressableByDevices) {
    args.devices = &args.memory->device;
    args.num_devices = 1;
  };
}

}  // namespace weft::pjrt
