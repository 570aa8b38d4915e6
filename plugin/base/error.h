// The one exception type of the plugin. Its code and text reach Python unchanged.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace weft {

// Numbered as the status codes of gRPC, PJRT and XLA's FFI are.
enum class Code {
  kCancelled = 1,
  kUnknown = 2,
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kPermissionDenied = 7,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kAborted = 10,
  kUnimplemented = 12,
  kInternal = 13,
  kUnavailable = 14,
  kDataLoss = 15,
};

template <typename... Parts>
std::string Cat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

class Error : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Error(Code code, const Parts&... parts)
      : std::runtime_error(Cat(parts...)), code_(code) {}

  Code code() const { return code_; }

 private:
  Code code_;
};

// The exception being handled, whatever its type, as an Error. Call only inside a catch block.
Error CurrentError();

// The text of an errno value, with the usual remedy where there is one.
std::string ErrnoText(int number);

}  // namespace weft
