// The one place where exceptions become PJRT_Error.
#pragma once

#include <optional>

#include "base/error.h"
#include "pjrt_c_api.h"

struct PJRT_Error {
  weft::Error error;
};

namespace weft::pjrt {

inline PJRT_Error* ToPjrt(const std::optional<Error>& error) {
  return error ? new PJRT_Error{*error} : nullptr;
}

// `Guard<Args>{} << body` is a C function that runs a lambda with no captures and lets nothing out.
template <typename Args>
struct Guard {
  template <typename Body>
  auto operator<<(Body) const -> PJRT_Error* (*)(Args*) {
    return [](Args* args) -> PJRT_Error* {
      try {
        Body()(*args);
        return nullptr;
      } catch (...) {
        return ToPjrt(CurrentError());
      }
    };
  }
};

}  // namespace weft::pjrt
