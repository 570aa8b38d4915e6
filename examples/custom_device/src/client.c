// The client and its devices. A client knows only this host: it never reads the node_id and
// num_nodes options, or the key-value store, that JAX offers it.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "toy.h"

#define INT_VALUE(key, value)                  \
  {.struct_size = PJRT_NamedValue_STRUCT_SIZE, \
   .name = key,                                \
   .name_size = sizeof(key) - 1,               \
   .type = PJRT_NamedValue_kInt64,             \
   .int64_value = value,                       \
   .value_size = 1}

#define STRING_VALUE(key, value)               \
  {.struct_size = PJRT_NamedValue_STRUCT_SIZE, \
   .name = key,                                \
   .name_size = sizeof(key) - 1,               \
   .type = PJRT_NamedValue_kString,            \
   .string_value = value,                      \
   .value_size = sizeof(value) - 1}

// Returns 0, which is never a valid count, unless the text is all digits.
static int64_t parse_count(const char* text, size_t size) {
  int64_t count = 0;
  for (size_t i = 0; i < size; ++i) {
    if (text[i] < '0' || text[i] > '9' || count > TOY_MAX_DEVICES) return 0;
    count = count * 10 + (text[i] - '0');
  }
  return count;
}

static int64_t requested_device_count(const PJRT_Client_Create_Args* args) {
  static const char key[] = "device_count";
  for (size_t i = 0; i < args->num_options; ++i) {
    const PJRT_NamedValue* option = &args->create_options[i];
    if (option->name_size != strlen(key) || memcmp(option->name, key, strlen(key))) continue;
    if (option->type == PJRT_NamedValue_kInt64) return option->int64_value;
    if (option->type != PJRT_NamedValue_kString) return 0;
    return parse_count(option->string_value, option->value_size);
  }
  const char* text = getenv("TOY_DEVICE_COUNT");
  return text && *text ? parse_count(text, strlen(text)) : 1;
}

static PJRT_Error* create(PJRT_Client_Create_Args* args) {
  int64_t count = requested_device_count(args);
  if (count < 1 || count > TOY_MAX_DEVICES) {
    return toy_error(PJRT_Error_Code_INVALID_ARGUMENT,
                     "toy: the device_count option, or TOY_DEVICE_COUNT, must be a whole number "
                     "from 1 to %d.",
                     TOY_MAX_DEVICES);
  }
  PJRT_NamedValue option = INT_VALUE("cpu_device_count", count);
  ARGS(PJRT_Client_Create, inner, .create_options = &option, .num_options = 1);
  RETURN_IF_ERROR(cpu->PJRT_Client_Create(&inner));
  args->client = inner.client;
  toy_trace("create", "devices", count);
  return NULL;
}

#define DEFINE_TEXT_GETTER(name, function, field, text) \
  static PJRT_Error* name(function##_Args* args) {      \
    args->field = text;                                 \
    args->field##_size = sizeof(text) - 1;              \
    return NULL;                                        \
  }

DEFINE_TEXT_GETTER(platform_name, PJRT_Client_PlatformName, platform_name, "toy")
DEFINE_TEXT_GETTER(platform_version, PJRT_Client_PlatformVersion, platform_version, "toy 0.1")
DEFINE_TEXT_GETTER(device_kind, PJRT_DeviceDescription_Kind, device_kind, "Toy T1")

static PJRT_Error* device_attributes(PJRT_DeviceDescription_Attributes_Args* args) {
  static const PJRT_NamedValue values[] = {
      INT_VALUE("core_count", 4),
      STRING_VALUE("stepping", "A0"),
  };
  args->attributes = values;
  args->num_attributes = COUNT(values);
  return NULL;
}

static char device_names[TOY_MAX_DEVICES][sizeof("ToyDevice(id=99)")];

static PJRT_Error* device_name(PJRT_DeviceDescription* device, const char** name, size_t* size) {
  ARGS(PJRT_DeviceDescription_Id, id, .device_description = device);
  RETURN_IF_ERROR(cpu->PJRT_DeviceDescription_Id(&id));
  *name = device_names[id.id];
  *size = strlen(*name);
  return NULL;
}

static PJRT_Error* to_string(PJRT_DeviceDescription_ToString_Args* args) {
  return device_name(args->device_description, &args->to_string, &args->to_string_size);
}

static PJRT_Error* debug_string(PJRT_DeviceDescription_DebugString_Args* args) {
  return device_name(args->device_description, &args->debug_string, &args->debug_string_size);
}

void toy_install_client(PJRT_Api* api) {
  for (int id = 0; id < TOY_MAX_DEVICES; ++id) {
    snprintf(device_names[id], sizeof(device_names[id]), "ToyDevice(id=%d)", id);
  }
  api->PJRT_Client_Create = create;
  api->PJRT_Client_PlatformName = platform_name;
  api->PJRT_Client_PlatformVersion = platform_version;
  api->PJRT_DeviceDescription_Kind = device_kind;
  api->PJRT_DeviceDescription_Attributes = device_attributes;
  api->PJRT_DeviceDescription_ToString = to_string;
  api->PJRT_DeviceDescription_DebugString = debug_string;
}
