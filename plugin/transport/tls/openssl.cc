#include "transport/tls/openssl.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "base/fork.h"
#include "transport/tls.h"

namespace weft::tls {
namespace {

std::atomic<int> users{0};
std::atomic<bool> exiting{false};

[[noreturn]] void ThrowNoOpenSsl() {
  const char* why = dlerror();
  throw Error(Code::kUnavailable, "cannot load OpenSSL (", why != nullptr ? why : "no reason given",
              "). Install libssl3 on Debian and Ubuntu, or openssl-libs on Fedora and RHEL.");
}

Library LoadOpenSsl() {
  void* const handle =
      dlopen(Cat("libssl.so.", OPENSSL_SHLIB_VERSION).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) ThrowNoOpenSsl();
  Library library;
#define WEFT_RESOLVE(name)                                                       \
  library.name = reinterpret_cast<decltype(library.name)>(dlsym(handle, #name)); \
  if (library.name == nullptr) ThrowNoOpenSsl();
  WEFT_OPENSSL(WEFT_RESOLVE)
#undef WEFT_RESOLVE
  // This registers OpenSSL's exit handler, if nothing has yet, so the one below runs before it.
  library.OPENSSL_init_ssl(0, nullptr);
  static const ForkCheck process;
  std::atexit([] {
    exiting = true;
    while (users > 0 && !process.forked()) std::this_thread::yield();
  });
  return library;
}

}  // namespace

const Library& OpenSsl() {
  static const Library library = LoadOpenSsl();
  return library;
}

std::string TakeReason() {
  const char* const reason = OpenSsl().ERR_reason_error_string(OpenSsl().ERR_get_error());
  OpenSsl().ERR_clear_error();
  return reason != nullptr ? reason : "no reason given";
}

InUse::InUse() {
  ++users;
  allowed_ = !exiting;
}

InUse::~InUse() { --users; }

}  // namespace weft::tls

namespace weft {

std::string LoadTls() { return tls::OpenSsl().OpenSSL_version(OPENSSL_VERSION); }

}  // namespace weft
