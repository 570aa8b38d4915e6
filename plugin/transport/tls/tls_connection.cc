// TLS 1.3 with a pre-shared key and an ephemeral key exchange. OpenSSL reads straight from the
// wire, and what it writes is gathered, so that several records cost one system call.
#include "transport/tls.h"
#include "transport/tls/openssl.h"

namespace weft::tls {
namespace {

constexpr size_t kTlsRecord = SSL3_RT_MAX_PLAIN_LENGTH;
constexpr size_t kSendAtOnce = 8 * kTlsRecord;
constexpr size_t kReadBuffer = 64 << 10;
constexpr char kCipherName[] = "TLS_AES_128_GCM_SHA256";
constexpr unsigned char kCipherCode[] = {0x13, 0x01};
constexpr unsigned char kIdentity[] = {'j', 'o', 'b'};
// A record that has been arriving for this long may have had its size damaged.
constexpr Duration kSuspicious = 500ms;
constexpr Duration kAskAgain = 10s;

class TlsConnection final : public Connection {
 public:
  TlsConnection(Fd socket, const Digest& key, bool calling, uint64_t records_per_key)
      : Connection(std::move(socket)), key_(key), records_per_key_(records_per_key) {
    const InUse use;
    if (!use) throw Error(Code::kCancelled, "this process is exiting");
    static const Shared shared = MakeShared();
    ssl_ = lib_.SSL_new(shared.context);
    BIO* const bio = ssl_ != nullptr ? lib_.BIO_new(shared.method) : nullptr;
    if (bio == nullptr) {
      lib_.SSL_free(ssl_);
      ThrowCannotSetUp();
    }
    lib_.BIO_set_data(bio, this);
    lib_.BIO_set_init(bio, 1);
    lib_.SSL_set_bio(ssl_, bio, bio);
    // Nothing is trusted, so a server that offers a certificate in place of the key fails.
    if (calling) lib_.SSL_set_verify(ssl_, SSL_VERIFY_PEER, nullptr);
    (calling ? lib_.SSL_set_connect_state : lib_.SSL_set_accept_state)(ssl_);
  }

  ~TlsConnection() override {
    CloseSend();
    if (const InUse use; use) lib_.SSL_free(ssl_);
  }

  bool Establish() override {
    if (established_) return true;
    Flush();
    const bool done = Call([&] { return lib_.SSL_do_handshake(ssl_); }) > 0;
    SendGathered();
    if (done && lib_.SSL_session_reused(ssl_) != 1) {
      throw failure_.emplace(LinkError::Kind::kRefused, "does not know this job's secret");
    }
    return established_ = done;
  }

  void Settle() override {
    settled_ = true;
    lib_.SSL_set_read_ahead(ssl_, 1);
  }

  size_t Send(Bytes head, Bytes body) override {
    if (!established_ || !Flush()) return 0;
    if (head.size() > kTlsRecord) body = std::exchange(head, {});
    body = body.first(std::min(body.size(), kSendAtOnce));
    const size_t size = head.size() + body.size();
    if (size == 0) return 0;
    if ((records_ += size / kTlsRecord + 2) > records_per_key_) {
      Call([&] { return lib_.SSL_key_update(ssl_, SSL_KEY_UPDATE_NOT_REQUESTED); });
      records_ = 0;
    }
    if (!head.empty()) {
      std::byte joined[kTlsRecord];
      const size_t of_body = std::min(body.size(), kTlsRecord - head.size());
      std::ranges::copy(body.first(of_body), std::ranges::copy(head, joined).out);
      if (!Write({joined, head.size() + of_body})) return 0;
      body = body.subspan(of_body);
    }
    if (!body.empty() && !Write(body)) return 0;
    SendGathered();
    return size;
  }

  void CloseSend() override {
    if (std::exchange(closed_, true) || !settled_) return;
    try {
      Call([&] { return lib_.SSL_shutdown(ssl_), 1; });
      SendGathered();
    } catch (const Error&) {
      // There is nobody left to tell.
    }
  }

  Bytes Peek() override {
    if (ready_.empty()) {
      if (!staging_) staging_ = std::make_unique_for_overwrite<std::byte[]>(kTlsRecord);
      ready_ = {staging_.get(), Decrypt({staging_.get(), kTlsRecord})};
    }
    return ready_;
  }

  void Consume(size_t size) override { ready_ = ready_.subspan(size); }

  size_t Read(MutableBytes into) override {
    if (!ready_.empty()) return Link::Read(into);
    size_t size = 0;
    do {
      size += Decrypt(into.subspan(size), size > 0);
    } while (size < into.size() && HasInput() && !has_deferred_);
    return size;
  }

  // TLS checks a record's size only with the rest of it, so one that has grown would be waited for
  // in vain. The peer writes whole records: if all that it has written is here, this one is false.
  void CheckHealth() override {
    Connection::CheckHealth();
    if (!starved_ || !settled_ || !lib_.SSL_has_pending(ssl_)) return;
    const Time now = Clock::now();
    if (!next_question_) next_question_ = now + kSuspicious;
    if (has_asked_ && wire()->HasCaughtUp()) {
      throw failure_.emplace(LinkError::Kind::kDamaged, "the size of a TLS record is wrong");
    }
    if (now < *next_question_) return;
    wire()->AskPeer();
    has_asked_ = true;
    next_question_ = now + kAskAgain;
  }

 private:
  // Never freed.
  struct Shared {
    SSL_CTX* context;
    BIO_METHOD* method;
  };

  [[noreturn]] static void ThrowCannotSetUp() {
    throw Error(Code::kInternal, "OpenSSL cannot set up TLS 1.3: ", TakeReason());
  }

  static Shared MakeShared() {
    const Library& lib = OpenSsl();
    SSL_CTX* const context = lib.SSL_CTX_new(lib.TLS_method());
    BIO_METHOD* const method = lib.BIO_meth_new(BIO_TYPE_SOURCE_SINK, "weft");
    if (context == nullptr || method == nullptr ||
        !lib.SSL_CTX_ctrl(context, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION, nullptr) ||
        !lib.SSL_CTX_set_ciphersuites(context, kCipherName)) {
      ThrowCannotSetUp();
    }
    lib.SSL_CTX_set_options(context, SSL_OP_NO_TICKET);
    lib.SSL_CTX_set_num_tickets(context, 0);
    lib.SSL_CTX_set_default_read_buffer_len(context, kReadBuffer);
    lib.SSL_CTX_set_psk_use_session_callback(
        context,
        [](SSL* ssl, const EVP_MD*, const unsigned char** id, size_t* size, SSL_SESSION** session) {
          *id = kIdentity;
          *size = sizeof(kIdentity);
          return MakeSession(ssl, session);
        });
    lib.SSL_CTX_set_psk_find_session_callback(
        context, [](SSL* ssl, const unsigned char*, size_t, SSL_SESSION** session) {
          return MakeSession(ssl, session);
        });
    lib.BIO_meth_set_read(method, [](BIO* bio, char* data, int size) {
      return Of(bio).Fetch(bio, std::as_writable_bytes(std::span(data, size)));
    });
    lib.BIO_meth_set_write(method, [](BIO* bio, const char* data, int size) {
      return Of(bio).Gather(std::as_bytes(std::span(data, size)));
    });
    lib.BIO_meth_set_ctrl(
        method, [](BIO*, int command, long, void*) -> long { return command == BIO_CTRL_FLUSH; });
    return {context, method};
  }

  static TlsConnection& Of(BIO* bio) {
    return *static_cast<TlsConnection*>(OpenSsl().BIO_get_data(bio));
  }

  // OpenSSL takes a pre-shared key in the form of a session.
  static int MakeSession(SSL* ssl, SSL_SESSION** result) {
    const Library& lib = OpenSsl();
    const Digest& key = Of(lib.SSL_get_rbio(ssl)).key_;
    const SSL_CIPHER* const cipher = lib.SSL_CIPHER_find(ssl, kCipherCode);
    SSL_SESSION* const session = lib.SSL_SESSION_new();
    if (session == nullptr || cipher == nullptr ||
        !lib.SSL_SESSION_set1_master_key(
            session, reinterpret_cast<const unsigned char*>(key.data()), key.size()) ||
        !lib.SSL_SESSION_set_cipher(session, cipher) ||
        !lib.SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION)) {
      lib.SSL_SESSION_free(session);
      return 0;
    }
    *result = session;
    return 1;
  }

  // OpenSSL calls these two, so they can't throw.
  int Fetch(BIO* bio, MutableBytes into) {
    lib_.BIO_clear_flags(bio, BIO_FLAGS_RWS | BIO_FLAGS_SHOULD_RETRY);
    try {
      if (const size_t size = wire()->Receive(into)) return size;
    } catch (...) {
      ended_ = CurrentLinkError();
    }
    lib_.BIO_set_flags(bio, BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY);
    return -1;
  }

  int Gather(Bytes bytes) {
    try {
      gathered_.insert(gathered_.end(), bytes.begin(), bytes.end());
      return bytes.size();
    } catch (const std::bad_alloc&) {
      return -1;
    }
  }

  void SendGathered() {
    if (gathered_.empty()) return;
    const Bytes part = gathered_;
    wire()->Send({&part, 1});
    gathered_.clear();
  }

  // Returns what `call` does, or 0 if it has to wait for the peer.
  int Call(auto call) {
    if (failure_) throw *failure_;
    const InUse use;
    if (!use) return 0;
    lib_.ERR_clear_error();
    const int result = call();
    if (result > 0) return result;
    switch (lib_.SSL_get_error(ssl_, result)) {
      case SSL_ERROR_WANT_READ:
        if (ended_) throw *ended_;
        return 0;
      case SSL_ERROR_ZERO_RETURN:
        throw LinkError::Closed();
      default:
        Fail();
    }
  }

  [[noreturn]] void Fail() {
    using enum LinkError::Kind;
    const bool is_alert = ERR_GET_REASON(lib_.ERR_peek_error()) >= SSL_AD_REASON_OFFSET;
    failure_.emplace(is_alert ? kRejected : kDamaged,
                     "TLS refused a record as altered or replayed (", TakeReason(), ")");
    try {
      if (settled_) SendGathered();  // An alert, which is the last that it can say.
    } catch (const LinkError&) {
      // There is nobody left to tell.
    }
    throw *failure_;
  }

  bool Write(Bytes bytes) {
    return Call([&] { return lib_.SSL_write(ssl_, bytes.data(), bytes.size()); }) > 0;
  }

  // With `may_defer`, an error is left for the next call, after the bytes that came before it.
  size_t Decrypt(MutableBytes into, bool may_defer = false) {
    if (into.empty() || !established_) return 0;
    const int wanted = std::min(into.size(), kTlsRecord);
    int size = 0;
    try {
      size = Call([&] { return lib_.SSL_read(ssl_, into.data(), wanted); });
    } catch (const LinkError&) {
      if (!may_defer) throw;
      has_deferred_ = true;
    }
    starved_ = size == 0;
    if (size > 0) next_question_.reset(), has_asked_ = false;
    return size;
  }

  bool HasInput() const override {
    return !ready_.empty() || has_deferred_ || (!starved_ && lib_.SSL_has_pending(ssl_));
  }

  const Library& lib_ = OpenSsl();
  const Digest key_;
  const uint64_t records_per_key_;
  SSL* ssl_ = nullptr;
  bool established_ = false;
  bool settled_ = false;
  bool closed_ = false;
  std::optional<LinkError> ended_;    // The wire has.
  std::optional<LinkError> failure_;  // After which OpenSSL allows no other call.

  std::vector<std::byte> gathered_;
  uint64_t records_ = 0;  // At least as many as the current key has sealed.

  std::unique_ptr<std::byte[]> staging_;
  Bytes ready_;
  bool starved_ = true;  // The latest read needed more from the wire.
  bool has_deferred_ = false;
  std::optional<Time> next_question_;
  bool has_asked_ = false;
};

}  // namespace
}  // namespace weft::tls

namespace weft {

ConnectionPtr MakeTlsConnection(Fd socket, const Digest& key, bool calling,
                                uint64_t records_per_key) {
  return std::make_unique<tls::TlsConnection>(std::move(socket), key, calling, records_per_key);
}

}  // namespace weft
