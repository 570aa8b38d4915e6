// OpenSSL, loaded at run time so that a wheel takes the host's, with its security updates.
#pragma once

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <string>

namespace weft::tls {

// clang-format off
#define WEFT_OPENSSL(X)                                                                            \
  X(BIO_clear_flags) X(BIO_get_data) X(BIO_meth_new) X(BIO_meth_set_ctrl) X(BIO_meth_set_read)     \
  X(BIO_meth_set_write) X(BIO_new) X(BIO_set_data) X(BIO_set_flags) X(BIO_set_init)                \
  X(ERR_clear_error) X(ERR_get_error) X(ERR_peek_error) X(ERR_reason_error_string)                 \
  X(OPENSSL_init_ssl) X(OpenSSL_version) X(SSL_CIPHER_find) X(SSL_CTX_ctrl) X(SSL_CTX_new)         \
  X(SSL_CTX_set_ciphersuites) X(SSL_CTX_set_default_read_buffer_len) X(SSL_CTX_set_num_tickets)    \
  X(SSL_CTX_set_options) X(SSL_CTX_set_psk_find_session_callback)                                  \
  X(SSL_CTX_set_psk_use_session_callback) X(SSL_SESSION_free) X(SSL_SESSION_new)                   \
  X(SSL_SESSION_set1_master_key) X(SSL_SESSION_set_cipher) X(SSL_SESSION_set_protocol_version)     \
  X(SSL_do_handshake) X(SSL_free) X(SSL_get_error) X(SSL_get_rbio) X(SSL_has_pending)              \
  X(SSL_key_update) X(SSL_new) X(SSL_read) X(SSL_session_reused) X(SSL_set_accept_state)           \
  X(SSL_set_bio) X(SSL_set_connect_state) X(SSL_set_read_ahead) X(SSL_set_verify) X(SSL_shutdown)  \
  X(SSL_write) X(TLS_method)
// clang-format on

struct Library {
#define WEFT_DECLARE(name) decltype(&::name) name;
  WEFT_OPENSSL(WEFT_DECLARE)
#undef WEFT_DECLARE
};

// Throws an Error if the library is missing.
const Library& OpenSsl();

// The reason for this thread's earliest error, which it then forgets with the rest.
std::string TakeReason();

// OpenSSL frees its tables in an exit handler, while weft's threads may still run. So each use of
// it holds one of these, and one that is false must leave it alone.
class InUse {
 public:
  InUse();
  ~InUse();
  explicit operator bool() const { return allowed_; }

 private:
  bool allowed_;
};

}  // namespace weft::tls
