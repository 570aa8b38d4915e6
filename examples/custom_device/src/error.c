// The toy returns both its own errors and XLA:CPU's. Its own have the pointer's low bit set.

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "toy.h"

typedef struct {
  PJRT_Error_Code code;
  char message[512];
} ToyError;

static ToyError* as_toy_error(const PJRT_Error* error) {
  uintptr_t bits = (uintptr_t)error;
  return bits & 1 ? (ToyError*)(bits - 1) : NULL;
}

PJRT_Error* toy_error(PJRT_Error_Code code, const char* format, ...) {
  ToyError* error = malloc(sizeof(ToyError));
  if (!error) abort();
  error->code = code;
  va_list values;
  va_start(values, format);
  vsnprintf(error->message, sizeof(error->message), format, values);
  va_end(values);
  return (PJRT_Error*)((uintptr_t)error + 1);
}

static void destroy(PJRT_Error_Destroy_Args* args) {
  ToyError* error = as_toy_error(args->error);
  if (error) {
    free(error);
  } else if (args->error) {
    cpu->PJRT_Error_Destroy(args);
  }
}

static void message(PJRT_Error_Message_Args* args) {
  ToyError* error = as_toy_error(args->error);
  if (error) {
    args->message = error->message;
    args->message_size = strlen(error->message);
  } else {
    cpu->PJRT_Error_Message(args);
  }
}

static PJRT_Error* get_code(PJRT_Error_GetCode_Args* args) {
  ToyError* error = as_toy_error(args->error);
  if (!error) return cpu->PJRT_Error_GetCode(args);
  args->code = error->code;
  return NULL;
}

bool toy_failed(PJRT_Error* error) {
  ARGS(PJRT_Error_Destroy, args, .error = error);
  destroy(&args);
  return error != NULL;
}

void toy_install_errors(PJRT_Api* api) {
  api->PJRT_Error_Destroy = destroy;
  api->PJRT_Error_Message = message;
  api->PJRT_Error_GetCode = get_code;
}
