#include "base/error.h"

#include <cerrno>
#include <new>
#include <system_error>

namespace weft {

Error CurrentError() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Error(Code::kResourceExhausted, "weft: out of host memory");
  } catch (const std::exception& error) {
    return Error(Code::kInternal, error.what());
  } catch (...) {
    return Error(Code::kUnknown, "weft: unknown C++ exception");
  }
}

std::string ErrnoText(int number) {
  std::string text = std::generic_category().message(number);
  if (number == EMFILE) text += " (raise the limit with `ulimit -n`, and the hard one if need be)";
  return text;
}

}  // namespace weft
