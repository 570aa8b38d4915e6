// Lets a connection through only if both ends know the job's keys. Links, control connections and
// status queries all open this way, inside TLS if the job has that:
//
//   caller:    hello, with a fresh nonce, and a proof of that
//   listener:  a fresh nonce, and a proof of both
//   caller:    a proof of both
//
// A proof is an HMAC, so no key is sent, and the last is of no use on another connection. The first
// could be replayed. It is there so that a stranger is told nothing.
#pragma once

#include <functional>

#include "base/hmac.h"
#include "transport/connection.h"

namespace weft {

// Peers whose number differs are refused when they join. Raise it with any change to a frame, to
// shared memory's layout, or to the bytes that an algorithm sends: frames don't name the algorithm.
inline constexpr uint16_t kProtocolVersion = 9;

// Two values derived from the job's secret: the caller proves one, and the listener the other.
struct Keys {
  Digest call{};
  Digest answer{};
};

struct Security {
  Keys keys;
  bool tls = false;  // On every TCP connection.
};

enum class Purpose : uint8_t { kLink, kControl, kStatus, kResume, kLifeline, kStacks };

inline bool IsQuery(Purpose purpose) {
  return purpose == Purpose::kStatus || purpose == Purpose::kStacks;
}

using Nonce = std::array<std::byte, 16>;

// What a connection is for.
struct Hello {
  uint32_t magic = 0x74666577;  // "weft"
  uint16_t version = kProtocolVersion;
  Purpose purpose = Purpose::kLink;
  Transport transport = Transport::kTcp;
  int16_t from = 0;  // A device, or for kControl and kLifeline a process.
  int16_t to = 0;
  uint32_t epoch = 0;  // The membership that the call belongs to.
  int32_t lane = 0;
  uint16_t stripe = 0;  // Which of a link's connections.
  uint16_t path = 0;    // Which of the paths between the two processes it takes.
  Nonce nonce{};        // It also names the connection, should that have to be resumed.
};
static_assert(sizeof(Hello) == 40);

// Calls `connect`, and says `hello`, whose nonce it chooses. Throws LinkError.
ConnectionPtr Call(const std::function<Fd()>& connect, Hello& hello, const Security& security,
                   const DeadlineCheck& check_deadline);

// The listener's side. No call blocks.
class Applicant {
 public:
  Applicant(Fd socket, bool is_unix, const Security& security);

  // Takes what the caller has sent, and returns whether it is through. Throws LinkError if it never
  // will be.
  bool Advance();

  pollfd Watch() const { return connection_->wire()->Watch(POLLIN); }
  // Whether what it has said so far came from the job, now or at some time.
  bool is_plausible() const { return is_plausible_; }

  const Hello& hello() const { return said_.hello; }
  ConnectionPtr Take() { return std::move(connection_); }

 private:
  bool Hear(size_t size);

  ConnectionPtr connection_;
  Keys keys_;
  bool is_unix_;
  bool is_plausible_ = false;
  struct {
    Hello hello;
    Digest first_proof, last_proof;
  } said_;
  size_t heard_ = 0;
  std::optional<Nonce> challenge_;
};

}  // namespace weft
