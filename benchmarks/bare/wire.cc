// Times weft's all-reduce over TCP with no checksum, with one, and with TLS, and a bare OpenSSL
// stream that swaps the same bytes, in turn, in the same two processes.
//
//   mpirun -n 2 wire SIZE...
//
// For each size it prints a JSON object with each side's seconds in each round.
#include <openssl/ssl.h>

#include "compare.h"
#include "pair.h"

namespace weft::bare {
namespace {

constexpr int kRounds = 61;

// As weft's: TLS 1.3, a pre-shared key and AES-128-GCM. It reads ahead, which makes it faster.
class BareTls {
 public:
  explicit BareTls(int rank) : socket_(ConnectRaw(rank)) {
    SSL_CTX* const context = SSL_CTX_new(TLS_method());
    SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
    SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, 64 << 10);
    SSL_CTX_set_psk_client_callback(
        context, [](SSL*, const char*, char* identity, unsigned, unsigned char* key, unsigned) {
          std::strcpy(identity, "bare");
          return Key(key);
        });
    SSL_CTX_set_psk_server_callback(
        context, [](SSL*, const char*, unsigned char* key, unsigned) { return Key(key); });
    ssl_ = SSL_new(context);
    SSL_CTX_free(context);
    SSL_set_fd(ssl_, socket_.get());
    (rank == 0 ? SSL_set_accept_state : SSL_set_connect_state)(ssl_);
    while (Moved(SSL_do_handshake(ssl_)) == 0) {
    }
  }

  ~BareTls() { SSL_free(ssl_); }

  void Swap(Bytes out, MutableBytes in) {
    while (!out.empty() || !in.empty()) {
      if (!out.empty()) out = out.subspan(Moved(SSL_write(ssl_, out.data(), out.size())));
      if (!in.empty()) in = in.subspan(Moved(SSL_read(ssl_, in.data(), in.size())));
    }
  }

 private:
  static unsigned Key(unsigned char* key) {
    std::memset(key, 1, 32);
    return 32;
  }

  size_t Moved(int result) const {
    if (result > 0) return result;
    const int error = SSL_get_error(ssl_, result);
    if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return 0;
    throw Error(Code::kInternal, "OpenSSL failed with error ", error);
  }

  Fd socket_;
  SSL* ssl_;
};

}  // namespace

void Main(int rank, std::span<char*> sizes) {
  Pair unchecked(rank, {.forced = Transport::kTcp, .checksum = false});
  Pair checked(rank, {.forced = Transport::kTcp});
  Pair encrypted(rank, {.security = {.tls = true}, .forced = Transport::kTcp});
  BareTls bare(rank);
  const Side sides[] = {{"no checksum", std::bind_front(&Pair::Run, &unchecked)},
                        {"checksum", std::bind_front(&Pair::Run, &checked)},
                        {"TLS", std::bind_front(&Pair::Run, &encrypted)},
                        {"OpenSSL", std::bind_front(&BareTls::Swap, &bare), false}};
  for (const char* size : sizes)
    Compare(rank, sides, {OpKind::kAllReduce, std::stoul(size)}, kRounds);
}

}  // namespace weft::bare
