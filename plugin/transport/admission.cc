#include "transport/admission.h"

#include <sys/random.h>

#include <cerrno>

#include "transport/tcp/checked.h"
#include "transport/tls.h"

namespace weft {
namespace {

// A real peer may be dropped in a crowd of strangers, or have its call damaged or reset.
constexpr int kCalls = 4;

struct Greeting {
  Hello hello;
  Digest proof;
};

struct Challenge {
  Nonce nonce;
  Digest proof;
};

// Each use of a key has its own label, so that none can stand in for another.
enum class Label : uint8_t { kGreeting, kChallenge, kResponse, kTls };

Digest Prove(const Digest& key, Label label, const Hello& hello, const Nonce& nonce = {}) {
  return Hmac(key, {BytesOf(label), BytesOf(hello), nonce});
}

Nonce FreshNonce() {
  Nonce nonce;
  if (getrandom(nonce.data(), nonce.size(), 0) != std::ssize(nonce)) {
    throw Error(Code::kInternal, "cannot get random bytes: ", ErrnoText(errno));
  }
  return nonce;
}

ConnectionPtr Wrap(Fd socket, bool is_unix, const Security& security, bool calling) {
  if (is_unix || !security.tls) return MakeCheckedConnection(std::move(socket));
  const Digest key = Hmac(security.keys.call, {BytesOf(Label::kTls)});
  return MakeTlsConnection(std::move(socket), key, calling);
}

}  // namespace

ConnectionPtr Call(const std::function<Fd()>& connect, Hello& hello, const Security& security,
                   const DeadlineCheck& check_deadline) {
  const Keys& keys = security.keys;
  for (int call = 1; call <= kCalls; ++call) {
    ConnectionPtr connection = Wrap(connect(), hello.transport == Transport::kShm, security, true);
    hello.nonce = FreshNonce();
    try {
      while (!connection->Establish()) connection->Await(false, check_deadline);
      const Greeting greeting{hello, Prove(keys.call, Label::kGreeting, hello)};
      connection->SendAll(BytesOf(greeting), check_deadline);
      Challenge challenge;
      connection->ReceiveAll(MutableBytesOf(challenge), check_deadline);
      const Nonce& nonce = challenge.nonce;
      if (!SameDigest(challenge.proof, Prove(keys.answer, Label::kChallenge, hello, nonce))) {
        throw LinkError(LinkError::Kind::kRefused, "does not know this job's secret");
      }
      connection->SendAll(Prove(keys.call, Label::kResponse, hello, nonce), check_deadline);
      return connection;
    } catch (const LinkError& error) {
      if (error.kind() == LinkError::Kind::kRefused) throw;
      check_deadline();
    }
  }
  throw LinkError(LinkError::Kind::kRefused, "refused the connection: it belongs to another job");
}

Applicant::Applicant(Fd socket, bool is_unix, const Security& security)
    : connection_(Wrap(std::move(socket), is_unix, security, false)),
      keys_(security.keys),
      is_unix_(is_unix) {}

bool Applicant::Hear(size_t size) {
  while (heard_ < size) {
    const size_t got = connection_->Read(MutableBytesOf(said_).first(size).subspan(heard_));
    if (got == 0) return false;
    heard_ += got;
  }
  return true;
}

bool Applicant::Advance() {
  const bool is_established = connection_->Establish();
  // TLS answers only a caller that has shown the key.
  is_plausible_ = connection_->wire()->progress().written > 0;
  if (!is_established || !Hear(sizeof(Greeting))) return false;
  const Hello& hello = said_.hello;
  if (!challenge_) {
    if (!SameDigest(said_.first_proof, Prove(keys_.call, Label::kGreeting, hello)) ||
        hello.magic != Hello().magic || hello.version != kProtocolVersion ||
        is_unix_ != (hello.transport == Transport::kShm)) {
      throw LinkError(LinkError::Kind::kRefused, "it is not from this job");
    }
    challenge_ = FreshNonce();
    const Challenge reply{*challenge_, Prove(keys_.answer, Label::kChallenge, hello, *challenge_)};
    connection_->SendAll(BytesOf(reply), GiveUpAfter(1s));
    is_plausible_ = true;
  }
  if (!Hear(sizeof(said_))) return false;
  if (!SameDigest(said_.last_proof, Prove(keys_.call, Label::kResponse, hello, *challenge_))) {
    throw LinkError(LinkError::Kind::kRefused, "it repeats an earlier call");
  }
  return true;
}

}  // namespace weft
