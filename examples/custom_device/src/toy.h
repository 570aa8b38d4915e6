// The toy plugin starts from a copy of XLA:CPU's function table, which stands in for the hardware.
// Each file then replaces the entries for one PJRT object.

#ifndef TOY_H_
#define TOY_H_

#include "pjrt_c_api.h"

#define TOY_MAX_DEVICES 64

// The newest StableHLO that the toy's compiler reads.
#define TOY_STABLEHLO_MAJOR 1
#define TOY_STABLEHLO_MINOR 12

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

#define RETURN_IF_ERROR(call)     \
  do {                            \
    PJRT_Error* failure = (call); \
    if (failure) return failure;  \
  } while (0)

// Declares the argument struct of a call to XLA:CPU.
#define ARGS(function, name, ...) \
  function##_Args name = {.struct_size = function##_Args_STRUCT_SIZE, __VA_ARGS__}

// XLA:CPU's own table.
extern const PJRT_Api* cpu;

PJRT_Error* toy_error(PJRT_Error_Code code, const char* format, ...)
    __attribute__((format(printf, 2, 3)));

// Destroys `error`, if there is one, and says whether there was.
bool toy_failed(PJRT_Error* error);

// Appends "<event> pid=<pid> <key>=<value>" to the file named by TOY_TRACE, if that is set.
void toy_trace(const char* event, const char* key, size_t value);

// Returns an error unless `code` is portable StableHLO that one device can run alone.
PJRT_Error* toy_check_program(const char* code, size_t size);

void toy_install_errors(PJRT_Api* api);
void toy_install_client(PJRT_Api* api);
void toy_install_compiler(PJRT_Api* api);
void toy_install_memory(PJRT_Api* api);

#endif  // TOY_H_
