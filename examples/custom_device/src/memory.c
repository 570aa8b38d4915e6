// Device memory: the host can't read it in place, and each device counts the bytes it holds.

#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "toy.h"

typedef struct {
  int64_t bytes;
  int64_t peak_bytes;
  int64_t allocations;
} Usage;

typedef struct {
  PJRT_Buffer* buffer;
  Usage* usage;
  int64_t bytes;
} Allocation;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
// By hardware id: like real hardware, a device is the same device in every client.
static Usage usages[TOY_MAX_DEVICES];
// A tsearch tree of Allocations, ordered by buffer.
static void* live;

static int by_buffer(const void* left, const void* right) {
  uintptr_t a = (uintptr_t)((const Allocation*)left)->buffer;
  uintptr_t b = (uintptr_t)((const Allocation*)right)->buffer;
  return (a > b) - (a < b);
}

static PJRT_Error* find_usage(PJRT_Device* device, Usage** usage) {
  ARGS(PJRT_Device_LocalHardwareId, id, .device = device);
  RETURN_IF_ERROR(cpu->PJRT_Device_LocalHardwareId(&id));
  *usage = &usages[id.local_hardware_id];
  return NULL;
}

static void track(PJRT_Buffer* buffer) {
  ARGS(PJRT_Buffer_OnDeviceSizeInBytes, size, .buffer = buffer);
  ARGS(PJRT_Buffer_Device, device, .buffer = buffer);
  Usage* usage = NULL;
  // A buffer that holds an error has no size, and takes no memory.
  if (toy_failed(cpu->PJRT_Buffer_OnDeviceSizeInBytes(&size)) ||
      toy_failed(cpu->PJRT_Buffer_Device(&device)) ||
      toy_failed(find_usage(device.device, &usage))) {
    return;
  }
  Allocation* allocation = malloc(sizeof(Allocation));
  if (!allocation) abort();
  *allocation = (Allocation){buffer, usage, size.on_device_size_in_bytes};
  pthread_mutex_lock(&mutex);
  if (!tsearch(allocation, &live, by_buffer)) abort();
  usage->allocations += 1;
  usage->bytes += allocation->bytes;
  if (usage->bytes > usage->peak_bytes) usage->peak_bytes = usage->bytes;
  pthread_mutex_unlock(&mutex);
}

static void untrack(PJRT_Buffer* buffer) {
  Allocation key = {.buffer = buffer};
  pthread_mutex_lock(&mutex);
  Allocation** node = tfind(&key, &live, by_buffer);
  if (node) {
    Allocation* allocation = *node;
    allocation->usage->bytes -= allocation->bytes;
    tdelete(&key, &live, by_buffer);
    free(allocation);
  }
  pthread_mutex_unlock(&mutex);
}

static PJRT_Error* memory_stats(PJRT_Device_MemoryStats_Args* args) {
  Usage* usage = NULL;
  RETURN_IF_ERROR(find_usage(args->device, &usage));
  pthread_mutex_lock(&mutex);
  // Callers don't clear the struct, so this also marks every other statistic as unset.
  *args = (PJRT_Device_MemoryStats_Args){
      .struct_size = args->struct_size,
      .extension_start = args->extension_start,
      .device = args->device,
      .bytes_in_use = usage->bytes,
      .peak_bytes_in_use = usage->peak_bytes,
      .peak_bytes_in_use_is_set = true,
      .num_allocs = usage->allocations,
      .num_allocs_is_set = true,
  };
  pthread_mutex_unlock(&mutex);
  return NULL;
}

static PJRT_Error* from_host(PJRT_Client_BufferFromHostBuffer_Args* args) {
  // A device with memory of its own can't adopt the host's.
  PJRT_HostBufferSemantics asked = args->host_buffer_semantics;
  args->host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall;
  PJRT_Error* error = cpu->PJRT_Client_BufferFromHostBuffer(args);
  args->host_buffer_semantics = asked;
  if (!error) track(args->buffer);
  return error;
}

static PJRT_Error* copy_to_device(PJRT_Buffer_CopyToDevice_Args* args) {
  RETURN_IF_ERROR(cpu->PJRT_Buffer_CopyToDevice(args));
  track(args->dst_buffer);
  return NULL;
}

static PJRT_Error* copy_to_memory(PJRT_Buffer_CopyToMemory_Args* args) {
  RETURN_IF_ERROR(cpu->PJRT_Buffer_CopyToMemory(args));
  track(args->dst_buffer);
  return NULL;
}

static PJRT_Error* count_outputs(PJRT_LoadedExecutable* loaded, size_t* count) {
  ARGS(PJRT_LoadedExecutable_GetExecutable, get, .loaded_executable = loaded);
  RETURN_IF_ERROR(cpu->PJRT_LoadedExecutable_GetExecutable(&get));
  ARGS(PJRT_Executable_NumOutputs, outputs, .executable = get.executable);
  PJRT_Error* error = cpu->PJRT_Executable_NumOutputs(&outputs);
  *count = outputs.num_outputs;
  ARGS(PJRT_Executable_Destroy, destroy, .executable = get.executable);
  toy_failed(cpu->PJRT_Executable_Destroy(&destroy));
  return error;
}

static PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* args) {
  size_t num_outputs = 0;
  RETURN_IF_ERROR(count_outputs(args->executable, &num_outputs));
  RETURN_IF_ERROR(cpu->PJRT_LoadedExecutable_Execute(args));
  for (size_t device = 0; device < args->num_devices; ++device) {
    for (size_t i = 0; i < args->num_args; ++i) {
      ARGS(PJRT_Buffer_IsDeleted, donated, .buffer = args->argument_lists[device][i]);
      if (!toy_failed(cpu->PJRT_Buffer_IsDeleted(&donated)) && donated.is_deleted) {
        untrack(donated.buffer);
      }
    }
    for (size_t i = 0; i < num_outputs; ++i) track(args->output_lists[device][i]);
  }
  return NULL;
}

static PJRT_Error* delete_buffer(PJRT_Buffer_Delete_Args* args) {
  untrack(args->buffer);
  return cpu->PJRT_Buffer_Delete(args);
}

static PJRT_Error* destroy_buffer(PJRT_Buffer_Destroy_Args* args) {
  untrack(args->buffer);
  return cpu->PJRT_Buffer_Destroy(args);
}

static PJRT_Error* is_on_cpu(PJRT_Buffer_IsOnCpu_Args* args) {
  args->is_on_cpu = false;
  return NULL;
}

void toy_install_memory(PJRT_Api* api) {
  api->PJRT_Device_MemoryStats = memory_stats;
  api->PJRT_Client_BufferFromHostBuffer = from_host;
  api->PJRT_Buffer_CopyToDevice = copy_to_device;
  api->PJRT_Buffer_CopyToMemory = copy_to_memory;
  api->PJRT_LoadedExecutable_Execute = execute;
  api->PJRT_Buffer_Delete = delete_buffer;
  api->PJRT_Buffer_Destroy = destroy_buffer;
  api->PJRT_Buffer_IsOnCpu = is_on_cpu;
}
