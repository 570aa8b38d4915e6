// The compiler takes one-device programs only. Its options are a serialized CompileOptionsProto.

#include <stdlib.h>

#include "reader.h"
#include "toy.h"

// Protocol buffer wire types.
enum { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };
// Field numbers: one in CompileOptionsProto, the rest in the message that it holds.
enum { kBuildOptions = 3, kDebugOptions = 3, kNumReplicas = 4, kNumPartitions = 5 };

typedef struct {
  uint64_t number;
  uint64_t value;  // Of a varint.
  Reader content;  // Of any other type.
  Reader encoded;  // The whole field.
} Field;

static uint64_t take_varint(Reader* reader) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    uint8_t byte = take_byte(reader);
    value |= (uint64_t)(byte & 0x7f) << shift;
    if (!(byte & 0x80)) break;
  }
  return value;
}

static Field take_field(Reader* message) {
  Field field = {.encoded = *message};
  uint64_t tag = take_varint(message);
  field.number = tag >> 3;
  if ((tag & 7) == kVarint) field.value = take_varint(message);
  if ((tag & 7) == kFixed64) field.content = take(message, 8);
  if ((tag & 7) == kFixed32) field.content = take(message, 4);
  if ((tag & 7) == kBytes) field.content = take(message, take_varint(message));
  field.encoded.size -= message->size;
  return field;
}

static PJRT_Error* check_one_device(Reader options) {
  while (options.size) {
    Field build = take_field(&options);
    while (build.number == kBuildOptions && build.content.size) {
      Field field = take_field(&build.content);
      if ((field.number == kNumReplicas || field.number == kNumPartitions) && field.value > 1) {
        return toy_error(PJRT_Error_Code_UNIMPLEMENTED,
                         "toy: the program has %llu %s, but the toy compiles for one device only. "
                         "To use several devices, run it under weft: WEFT_DRIVER=toy.",
                         (unsigned long long)field.value,
                         field.number == kNumReplicas ? "replicas" : "partitions");
      }
    }
  }
  return NULL;
}

static char* append(char* out, Reader bytes) {
  memcpy(out, bytes.data, bytes.size);
  return out + bytes.size;
}

// Copies `options` to `out` without jaxlib's XLA flags, which are for a newer XLA than the toy's
// and make it log errors. Returns the size of the copy, which is never larger.
static size_t drop_xla_flags(Reader options, char* out) {
  char* end = out;
  while (options.size) {
    Field build = take_field(&options);
    if (build.number != kBuildOptions || !build.content.size) {
      end = append(end, build.encoded);
      continue;
    }
    char* length = end + 1;
    char* content = end + (build.encoded.size - build.content.size);
    *end = kBuildOptions << 3 | kBytes;
    end = content;
    while (build.content.size) {
      Field field = take_field(&build.content);
      if (field.number != kDebugOptions) end = append(end, field.encoded);
    }
    // The new length is padded to the width of the old one.
    for (size_t rest = end - content; length < content; ++length, rest >>= 7) {
      *length = (char)((rest & 0x7f) | (length + 1 < content ? 0x80 : 0));
    }
  }
  return end - out;
}

static PJRT_Error* compile(PJRT_Client_Compile_Args* args) {
  const PJRT_Program* program = args->program;
  Reader options = {args->compile_options, args->compile_options_size, false};
  toy_trace("compile", "bytes", program->code_size);
  RETURN_IF_ERROR(check_one_device(options));
  RETURN_IF_ERROR(toy_check_program(program->code, program->code_size));

  char* own_options = malloc(options.size + 1);
  if (!own_options) abort();
  ARGS(PJRT_Client_Compile, inner, .client = args->client, .program = program,
       .compile_options = own_options,
       .compile_options_size = drop_xla_flags(options, own_options));
  PJRT_Error* error = cpu->PJRT_Client_Compile(&inner);
  free(own_options);
  args->executable = inner.executable;
  return error;
}

void toy_install_compiler(PJRT_Api* api) { api->PJRT_Client_Compile = compile; }
