"""The layouts of the PJRT C API's structs, as far as the probes use them.

The API only ever appends fields. So a struct is declared up to the last field that is used, and is
passed zero-padded to a size that no version has reached: an older plugin reads less of it, and a
newer one sees its new fields unset.
"""

import ctypes
import functools
from typing import Any

PADDED_SIZE = 1024

_TYPES: dict[str, Any] = {
    "": ctypes.c_void_p,
    "size": ctypes.c_size_t,
    "int": ctypes.c_int,
    "i64": ctypes.c_int64,
    "bool": ctypes.c_bool,
}

# The fields after the two that every struct starts with, as `name:type`. Pointers have no type.
_TEXT = "of text size:size"
_LIST = "of items count:size"
_FIELDS = {
    "Api": "version_size:size version_extension major:int minor:int functions",
    "Program": "code code_size:size format format_size:size",
    "NamedValue": "name name_size:size type:int value:i64 count:size",
    "KeyValueGet": "key key_size:size timeout_ms:int make_error user value value_size:size free",
    "KeyValueTryGet": "key key_size:size make_error user value value_size:size free",
    "KeyValuePut": "key key_size:size value value_size:size make_error user",
    "Error_Message": _TEXT,
    "Error_GetCode": "of value:int",
    "Plugin_Attributes": "items count:size",
    "Client_Create": "options count:size get get_user put put_user client try_get",
    "Client_PlatformName": _TEXT,
    "Client_PlatformVersion": _TEXT,
    "Client_ProcessIndex": "of value:int",
    "Client_Devices": _LIST,
    "Client_AddressableDevices": _LIST,
    "Client_LookupDevice": "of id:int device",
    "Client_LookupAddressableDevice": "of id:int device",
    "Client_DefaultDeviceAssignment": "of replicas:int partitions:int count:size ids",
    "Client_Compile": "of program options options_size:size executable",
    "Client_BufferFromHostBuffer": "of data type:int dims rank:size strides stride_count:size "
    "semantics:int device memory layout done buffer",
    "Client_CreateUninitializedBuffer": "of dims rank:size type:int layout device memory value",
    "DeviceDescription_Id": "of value:int",
    "DeviceDescription_ProcessIndex": "of value:int",
    "DeviceDescription_Attributes": "of count:size items",
    "DeviceDescription_Kind": _TEXT,
    "Device_IsAddressable": "of value:bool",
    "Device_LocalHardwareId": "of value:int",
    "Device_AddressableMemories": _LIST,
    "Device_MemoryStats": "of bytes_in_use:i64 peak_bytes_in_use:i64 has_peak_bytes_in_use:bool "
    "num_allocs:i64 has_num_allocs:bool largest_alloc_size:i64 has_largest_alloc_size:bool "
    "bytes_limit:i64 has_bytes_limit:bool",
    "Memory_Id": "of value:int",
    "Memory_Kind": _TEXT,
    "Executable_OptimizedProgram": "of program",
    "Executable_Serialize": "of text size:size owner free",
    "Executable_DeserializeAndLoad": "of text size:size value",
    "LoadedExecutable_GetDeviceAssignment": "of text size:size owner free",
    "LoadedExecutable_Execute": "of options arguments device_count:size argument_count:size "
    "outputs events",
    "Buffer_ToHostBuffer": "of layout data size:size event",
    "Buffer_CopyRawToHost": "of data offset:i64 size:i64 event",
    "Buffer_CopyToDevice": "of to value",
    "Buffer_CopyToMemory": "of to value",
    "Event_OnReady": "of callback",
}
# Every other call takes an object, and answers with a pointer or with fields that go unread.
_DEFAULT_FIELDS = "of value"


def _numbered(names: str) -> dict[int, str]:
    return dict(enumerate(names.split()))


F32 = 11
NOT_FOUND, DEADLINE_EXCEEDED, ALREADY_EXISTS = 5, 4, 6
ERROR_CODES = _numbered(
    "OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS "
    "PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED "
    "INTERNAL UNAVAILABLE DATA_LOSS UNAUTHENTICATED"
)
EXTENSIONS = _numbered(
    "GpuCustomCall Profiler CustomPartitioner Stream Layouts FFI MemoryDescriptions Triton "
    "RawBuffer PhaseCompile Example Unknown CrossHostTransfers ExecutableMetadata Callback "
    "HostAllocator"
)


class Extension(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("type", ctypes.c_int), ("next", ctypes.c_void_p))


@functools.cache
def layout(name: str) -> Any:
    """The ctypes class for a struct, or for the arguments of a call."""
    declared = f"struct_size:size extensions {_FIELDS.get(name, _DEFAULT_FIELDS)}"
    parts = (field.partition(":") for field in declared.split())
    fields = [(field, _TYPES[kind]) for field, _, kind in parts]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def padded(struct: str, /, **fields: Any) -> Any:
    """A padded struct. Bytes and ctypes objects are passed by address, and live as long as it."""
    result = layout(struct).from_buffer(bytearray(PADDED_SIZE))
    result.struct_size = PADDED_SIZE
    result.referents = fields
    for field, value in fields.items():
        setattr(result, field, value if value is None or isinstance(value, int) else address(value))
    return result


def address(value: Any) -> int | None:
    if isinstance(value, ctypes.Structure):
        return ctypes.addressof(value)
    return ctypes.cast(value, ctypes.c_void_p).value


def pointers(*values: int | None) -> Any:
    return (ctypes.c_void_p * len(values))(*values)


def read_bytes(start: int | None, size: int) -> bytes:
    return ctypes.string_at(start, size) if start else b""


def read_text(start: int | None, size: int) -> str:
    return read_bytes(start, size).decode(errors="replace")


def read_array(element: Any, start: int | None, count: int) -> list[Any]:
    return list((element * count).from_address(start)) if start else []
