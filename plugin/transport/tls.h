// TLS 1.3, from OpenSSL. A build without its headers gets tls_absent.cc.
#pragma once

#include "base/hmac.h"
#include "transport/connection.h"

namespace weft {

// Loads OpenSSL and returns its version. Throws an Error that says what to install.
std::string LoadTls();

// AES-GCM is safe for 2^24.5 records under one key (RFC 8446, section 5.5).
inline constexpr uint64_t kRecordsPerKey = 1 << 22;

// Only a peer that has the same `key` gets through its handshake. There are no certificates.
ConnectionPtr MakeTlsConnection(Fd socket, const Digest& key, bool calling,
                                uint64_t records_per_key = kRecordsPerKey);

}  // namespace weft
