#include "base/log.h"

#include <unistd.h>

#include <atomic>

namespace weft {
namespace {
std::atomic<LogLevel> threshold{LogLevel::kWarning};
}

void SetLogLevel(LogLevel level) { threshold = level; }

bool ShouldLog(LogLevel level) { return level >= threshold.load(std::memory_order_relaxed); }

void WriteLog(std::string_view text) {
  // One write, so that lines from several threads and processes don't interleave.
  const std::string line = Cat(text.starts_with("weft: ") ? "" : "weft: ", text, "\n");
  [[maybe_unused]] ssize_t written = write(STDERR_FILENO, line.data(), line.size());
}

}  // namespace weft
