// The entry point: loads XLA:CPU and builds the toy's function table from it.

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "toy.h"

// pip installs toy_device/ and xla_plugins/ side by side. $ORIGIN is this library's folder.
#define CPU_LIBRARY "$ORIGIN/../xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"

const PJRT_Api* cpu;
static PJRT_Api api;
static char load_failure[400];

void toy_trace(const char* event, const char* key, size_t value) {
  const char* path = getenv("TOY_TRACE");
  if (!path || !*path) return;
  FILE* file = fopen(path, "a");
  if (!file) {
    perror("toy: can't append to the file named by TOY_TRACE");
    return;
  }
  fprintf(file, "%s pid=%d %s=%zu\n", event, (int)getpid(), key, value);
  fclose(file);
}

static PJRT_Error* initialize(PJRT_Plugin_Initialize_Args* args) {
  if (cpu) return cpu->PJRT_Plugin_Initialize(args);
  return toy_error(PJRT_Error_Code_FAILED_PRECONDITION,
                   "toy: can't load XLA:CPU (%s). Install xla-cpu-pjrt beside toy-device.",
                   load_failure);
}

#define VERSION_ATTRIBUTE(key, version)        \
  {.struct_size = PJRT_NamedValue_STRUCT_SIZE, \
   .name = key,                                \
   .name_size = sizeof(key) - 1,               \
   .type = PJRT_NamedValue_kInt64List,         \
   .int64_array_value = version,               \
   .value_size = 3}

// JAX reads these to choose the version that it serializes programs at.
static PJRT_Error* attributes(PJRT_Plugin_Attributes_Args* args) {
  static const int64_t newest[] = {TOY_STABLEHLO_MAJOR, TOY_STABLEHLO_MINOR, 0};
  static const int64_t oldest[] = {0, 9, 0};
  static const PJRT_NamedValue values[] = {
      VERSION_ATTRIBUTE("stablehlo_current_version", newest),
      VERSION_ATTRIBUTE("stablehlo_minimum_version", oldest),
  };
  args->attributes = values;
  args->num_attributes = COUNT(values);
  return NULL;
}

#define DEFINE_UNIMPLEMENTED(function)                                                        \
  static PJRT_Error* no_##function(function##_Args* args) {                                   \
    (void)args;                                                                               \
    return toy_error(PJRT_Error_Code_UNIMPLEMENTED, "toy: " #function " is not implemented"); \
  }
#define INSTALL_UNIMPLEMENTED(function) api.function = no_##function;

// What single-host JAX can do without.
#define UNIMPLEMENTED_CALLS(X)                     \
  X(PJRT_Client_CreateAliasBuffer)                 \
  X(PJRT_Client_CreateBuffersForAsyncHostToDevice) \
  X(PJRT_Client_CreateUninitializedBuffer)         \
  X(PJRT_Client_CreateViewOfDeviceBuffer)          \
  X(PJRT_Client_TopologyDescription)               \
  X(PJRT_Compile)                                  \
  X(PJRT_TopologyDescription_Create)

UNIMPLEMENTED_CALLS(DEFINE_UNIMPLEMENTED)

static void build_api(void) {
  void* library = dlopen(CPU_LIBRARY, RTLD_NOW | RTLD_LOCAL);
  const PJRT_Api* (*get_cpu_api)(void) = library ? dlsym(library, "GetPjrtApi") : NULL;
  if (get_cpu_api) {
    cpu = get_cpu_api();
    memcpy(&api, cpu, cpu->struct_size < sizeof(api) ? cpu->struct_size : sizeof(api));
  } else {
    // GetPjrtApi has no way to fail, so PJRT_Plugin_Initialize reports this.
    snprintf(load_failure, sizeof(load_failure), "%s", dlerror());
  }
  api.struct_size = PJRT_Api_STRUCT_SIZE;
  api.extension_start = NULL;
  api.pjrt_api_version = (PJRT_Api_Version){.struct_size = PJRT_Api_Version_STRUCT_SIZE,
                                            .major_version = PJRT_API_MAJOR,
                                            .minor_version = PJRT_API_MINOR};
  api.PJRT_Plugin_Initialize = initialize;
  api.PJRT_Plugin_Attributes = attributes;
  UNIMPLEMENTED_CALLS(INSTALL_UNIMPLEMENTED)
  toy_install_errors(&api);
  toy_install_client(&api);
  toy_install_compiler(&api);
  toy_install_memory(&api);
}

__attribute__((visibility("default"))) const PJRT_Api* GetPjrtApi(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, build_api);
  return &api;
}
