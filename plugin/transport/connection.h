// A socket's bytes, checked or encrypted. It is the TCP link, and it carries all else that the
// processes of a job say to each other. No byte is given out before it has passed its check.
// Send takes all of a `head` of up to 8 KiB, or nothing.
#pragma once

#include <memory>

#include "transport/link.h"
#include "transport/tcp/wire.h"

namespace weft {

class Connection : public Link {
 public:
  explicit Connection(Fd socket) : wire_(std::make_shared<Wire>(std::move(socket))) {}

  const std::shared_ptr<Wire>& wire() const { return wire_; }

  // Goes on with the handshake, if it has one, and returns whether bytes can be sent yet.
  virtual bool Establish() { return true; }
  // Until this it reads no more than it gives out, so that its socket can still be released.
  virtual void Settle() = 0;
  // Leaves what it sends from now on to TCP's own checksum. TLS ignores this.
  virtual void SkipChecksums() {}

  Transport transport() const final { return Transport::kTcp; }
  bool PeekCopies() const final { return true; }
  bool Flush() final { return wire_->Flush(); }
  bool flushed() const final { return wire_->flushed(); }
  bool BeginWait(bool to_send, std::vector<pollfd>& fds) final;
  void CheckHealth() override { wire_->CheckHealth(); }

  // These block. They throw LinkError, or what `check_deadline` does.
  void Await(bool to_send, const DeadlineCheck& check_deadline);
  void SendAll(Bytes data, const DeadlineCheck& check_deadline);
  void ReceiveAll(MutableBytes into, const DeadlineCheck& check_deadline);

 protected:
  // Whether a read could get somewhere with what has already left the socket.
  virtual bool HasInput() const = 0;

 private:
  const std::shared_ptr<Wire> wire_;
};

using ConnectionPtr = std::unique_ptr<Connection>;

}  // namespace weft
