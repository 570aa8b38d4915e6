// The one interface that every transport implements.
#pragma once

#include <poll.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/types.h"

namespace weft {

enum class Transport : uint8_t { kLocal, kShm, kTcp, kRdma };

inline const char* Name(Transport transport) {
  constexpr const char* kNames[] = {"local", "shm", "tcp", "rdma"};
  return kNames[static_cast<int>(transport)];
}

// The connection is gone. The text completes the sentence "process N ...", but for the kinds that
// are the network's doing, whose text is a clause of its own.
class LinkError : public Error {
 public:
  enum class Kind {
    kClosed,       // The peer's end was closed.
    kSilent,       // Its host has stopped acknowledging what is sent.
    kRefused,      // Nothing listens on its port, or what does is not of this job.
    kTimedOut,     // It did not answer by a deadline.
    kUnreachable,  // The network says that there is no way to it.
    kProtocol,     // It sent something that makes no sense.
    kOther,
    // The network's doing:
    kDamaged,   // What arrived is not what was sent.
    kRejected,  // The peer says that of what was sent to it.
    kBroken,    // The connection ended, and the peer has since answered but can't resume it.
    kCut,       // The connection ended, and the peer can't be called again. It may have died.
  };

  template <typename... Parts>
  explicit LinkError(Kind kind, const Parts&... parts)
      : Error(Code::kUnavailable, parts...), kind_(kind) {}

  static LinkError Closed() { return LinkError(Kind::kClosed, "closed its connection"); }
  // For a kCut that nothing else explains.
  static LinkError Vanished() {
    return LinkError(Kind::kOther,
                     "closed its connection, or the network did, and can't be called "
                     "again. See its log, and check its host");
  }
  // By the peer's kernel, as when it dies with bytes unread, or by something on the way.
  static LinkError Reset() {
    LinkError error = Closed();
    error.is_reset_ = true;
    return error;
  }

  Kind kind() const { return kind_; }
  bool is_reset() const { return is_reset_; }

 private:
  Kind kind_;
  bool is_reset_ = false;
};

// The exception being handled, whatever its type, as a LinkError. Call only inside a catch block.
inline LinkError CurrentLinkError() {
  try {
    throw;
  } catch (const LinkError& error) {
    return error;
  } catch (...) {
    return LinkError(LinkError::Kind::kOther, CurrentError().what());
  }
}

// A reliable, ordered stream of bytes in each direction between two devices. No call blocks, and
// there is no progress thread: the device's own thread drives its links, one call at a time. Once
// Flush has returned true, bytes that Send accepted reach the peer with no further call.
class Link {
 public:
  virtual ~Link() = default;

  virtual Transport transport() const = 0;

  // Takes as much of `head` and then of `body` as fits now, and returns how many bytes that was.
  virtual size_t Send(Bytes head, Bytes body) = 0;
  // As Send, but the peer may read `body` where it lies, and it counts as taken only as that
  // happens. So the caller must go on lending the rest of it, unchanged, or else call Recall.
  virtual size_t Lend(Bytes head, Bytes body) { return Send(head, body); }
  // Ends a loan, and returns how many more of its bytes had been taken.
  virtual size_t Recall() { return 0; }
  // Sends more of what it has accepted, and returns whether all of that is on its way.
  virtual bool Flush() { return true; }
  virtual bool flushed() const { return true; }

  // The next bytes that have arrived, in the link's own memory, so that a reduction can read them
  // in place. Empty if there are none. Throws LinkError once the peer is gone and all are consumed.
  // Consume must follow at once if there are any, since a lender may be waiting for them.
  virtual Bytes Peek() = 0;
  virtual void Consume(size_t size) = 0;
  // Whether Peek has to copy the bytes anyway, so that Read costs no more.
  virtual bool PeekCopies() const { return false; }

  // Copies out bytes that have arrived and returns how many. It may overwrite the rest of `into`.
  virtual size_t Read(MutableBytes into) {
    const Bytes ready = Peek();
    const size_t size = std::min(ready.size(), into.size());
    if (size == 0) return 0;
    std::memcpy(into.data(), ready.data(), size);
    Consume(size);
    return size;
  }

  // Gets ready to sleep until there is room to send or data to receive, as asked, by adding what to
  // poll to `fds`. Returns false if there is no need to sleep. EndWait always follows; a link that
  // is waited on in both directions gets both calls twice.
  virtual bool BeginWait(bool to_send, std::vector<pollfd>& fds) = 0;
  virtual void EndWait() {}

  // Called a few times a second during a long wait. Throws LinkError if the peer's host is silent.
  virtual void CheckHealth() {}

  // Tells the peer that nothing follows what was already sent.
  virtual void CloseSend() = 0;
};

}  // namespace weft
