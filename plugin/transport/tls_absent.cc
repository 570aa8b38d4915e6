#include "transport/tls.h"

namespace weft {

std::string LoadTls() {
  throw Error(Code::kUnimplemented,
              "this build of weft has no TLS. Install the headers of OpenSSL 3 (libssl-dev on "
              "Debian and Ubuntu, openssl-devel on Fedora and RHEL), then reinstall jax-weft.");
}

ConnectionPtr MakeTlsConnection(Fd, const Digest&, bool, uint64_t) {
  LoadTls();
  return nullptr;
}

}  // namespace weft
