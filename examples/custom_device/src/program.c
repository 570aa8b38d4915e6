// Decides whether the toy can run a program, without linking MLIR. A program is MLIR bytecode: a
// header that names its StableHLO version, then sections. One section lists every string and
// another every operation that is used, and those two are enough.

#include <stdio.h>
#include <stdlib.h>

#include "reader.h"
#include "toy.h"

enum { kStringSection = 0, kDialectSection = 1, kSectionIsAligned = 0x80 };

typedef struct {
  Reader* items;
  size_t count;
} Strings;

// The first byte's trailing zeros count the bytes that follow it.
static uint64_t take_varint(Reader* reader) {
  uint8_t first = take_byte(reader);
  int extra = first ? __builtin_ctz(first) : 8;
  uint64_t rest = 0;
  for (int i = 0; i < extra; ++i) rest |= (uint64_t)take_byte(reader) << (8 * i);
  return first ? (rest << 8 | first) >> (extra + 1) : rest;
}

static Reader take_section(Reader* reader, const char* file_start, int* id) {
  uint8_t tag = take_byte(reader);
  uint64_t size = take_varint(reader);
  if (tag & kSectionIsAligned) {
    uint64_t alignment = take_varint(reader);
    take(reader, -(uint64_t)(reader->data - file_start) & (alignment - 1));
  }
  *id = tag & ~kSectionIsAligned;
  return take(reader, size);
}

// The lengths come first, from the last string to the first. Each counts a closing NUL.
static Strings read_strings(Reader* section) {
  uint64_t count = take_varint(section);
  if (count > section->size) count = 0;
  Strings strings = {calloc(count + 1, sizeof(Reader)), count};
  if (!strings.items) abort();
  for (size_t i = count; i-- > 0;) strings.items[i].size = take_varint(section);
  for (size_t i = 0; i < count; ++i) {
    strings.items[i] = take(section, strings.items[i].size);
    if (strings.items[i].size) strings.items[i].size -= 1;
  }
  return strings;
}

static Reader string_at(Strings strings, uint64_t index) {
  return index < strings.count ? strings.items[index] : (Reader){"", 0, true};
}

static PJRT_Error* reject(const char* what, Reader name) {
  return toy_error(PJRT_Error_Code_UNIMPLEMENTED,
                   "toy: the program has %s (%.*s), but the toy runs only plain StableHLO on one "
                   "device. To use several devices, run it under weft: WEFT_DRIVER=toy.",
                   what, (int)name.size, name.data);
}

static PJRT_Error* check_operation(Reader dialect, Reader name, bool meshless) {
  static const char* const collectives[] = {"all_", "collective_", "reduce_scatter_"};
  if (equals(dialect, "builtin")) return NULL;
  if (equals(dialect, "sdy")) return meshless ? NULL : reject("a sharding annotation", dialect);
  if (!equals(dialect, "vhlo")) return reject("an operation from another dialect", dialect);
  for (size_t i = 0; i < COUNT(collectives); ++i) {
    if (starts_with(name, collectives[i])) return reject("a collective", name);
  }
  if (starts_with(name, "partition_id_") || starts_with(name, "replica_id_")) {
    return reject("an operation that asks which device it is on", name);
  }
  return NULL;
}

// The section lists the dialects' names, then groups of operation names, one dialect to a group.
// A name is an index into the strings, with a flag in its low bit.
static PJRT_Error* check_operations(Reader* section, const char* file_start, Strings strings) {
  // Even on one device, JAX marks committed arrays with a sharding over a mesh with no axes.
  bool meshless = false;
  for (size_t i = 0; i < strings.count; ++i) meshless |= equals(strings.items[i], "empty_mesh");

  Reader dialects[16];
  uint64_t count = take_varint(section);
  for (size_t i = 0; i < count && i < COUNT(dialects); ++i) {
    uint64_t name = take_varint(section);
    dialects[i] = string_at(strings, name >> 1);
    int id;
    if (name & 1) take_section(section, file_start, &id);  // The dialect's version.
  }
  take_varint(section);  // The number of operations.
  while (section->size && !section->overrun) {
    uint64_t dialect = take_varint(section);
    if (dialect >= count || count > COUNT(dialects)) section->overrun = true;
    for (uint64_t left = take_varint(section); left && !section->overrun; --left) {
      Reader name = string_at(strings, take_varint(section) >> 1);
      RETURN_IF_ERROR(check_operation(dialects[dialect], name, meshless));
    }
  }
  return NULL;
}

// Attribute names and custom call targets are among the strings.
static PJRT_Error* check_strings(Strings strings) {
  for (size_t i = 0; i < strings.count; ++i) {
    Reader text = strings.items[i];
    if (equals(text, "mhlo.sharding") || starts_with(text, "mhlo.spmd_") ||
        starts_with(text, "xla.sdy.")) {
      return reject("a sharding annotation", text);
    }
  }
  return NULL;
}

static PJRT_Error* check_header(Reader* file) {
  bool is_bytecode = equals(take(file, 4), "ML\xefR");
  take_varint(file);  // The bytecode's own version.
  const char* producer = file->data;
  take(file, strnlen(file->data, file->size) + 1);
  int major, minor;
  if (!is_bytecode || file->overrun || sscanf(producer, "StableHLO_v%d.%d", &major, &minor) != 2) {
    return toy_error(PJRT_Error_Code_INVALID_ARGUMENT,
                     "toy: the program is not a portable StableHLO artifact. Serialize it with "
                     "stablehlo.serialize_portable_artifact, and leave no mhlo operation in it.");
  }
  if (major > TOY_STABLEHLO_MAJOR ||
      (major == TOY_STABLEHLO_MAJOR && minor > TOY_STABLEHLO_MINOR)) {
    return toy_error(PJRT_Error_Code_INVALID_ARGUMENT,
                     "toy: the program is StableHLO %d.%d, but the toy reads at most %d.%d. "
                     "Serialize it at the plugin's stablehlo_current_version.",
                     major, minor, TOY_STABLEHLO_MAJOR, TOY_STABLEHLO_MINOR);
  }
  return NULL;
}

PJRT_Error* toy_check_program(const char* code, size_t size) {
  Reader file = {code, size, false};
  RETURN_IF_ERROR(check_header(&file));
  Reader string_section = {"", 0, true};
  Reader dialect_section = {"", 0, true};
  while (file.size) {
    int id;
    Reader section = take_section(&file, code, &id);
    if (id == kStringSection) string_section = section;
    if (id == kDialectSection) dialect_section = section;
  }
  Strings strings = read_strings(&string_section);
  PJRT_Error* error = check_operations(&dialect_section, code, strings);
  if (!error) error = check_strings(strings);
  free(strings.items);
  if (!error && (file.overrun || string_section.overrun || dialect_section.overrun)) {
    error = toy_error(PJRT_Error_Code_INVALID_ARGUMENT,
                      "toy: the program's bytecode is cut short or damaged. Serialize it again.");
  }
  return error;
}
