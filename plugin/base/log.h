// Logging straight to stderr. It needs no GIL, so a cause is printed even when Python is stuck.
#pragma once

#include <string_view>

#include "base/error.h"

namespace weft {

enum class LogLevel { kDebug, kInfo, kWarning, kError };

void SetLogLevel(LogLevel level);
bool ShouldLog(LogLevel level);
void WriteLog(std::string_view text);

template <typename... Parts>
void Log(LogLevel level, const Parts&... parts) {
  if (ShouldLog(level)) WriteLog(Cat(parts...));
}

}  // namespace weft
