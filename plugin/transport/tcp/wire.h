// The raw bytes of a connection, which can outlive its socket.
//
// A reset throws away what the sender's kernel still held. So a resumable wire keeps a copy of
// each byte until the peer's host has acknowledged it, and empties its socket before it lets go of
// it. Given a new socket, each end then sends from where the other had got to.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "transport/link.h"
#include "transport/socket.h"
#include "transport/tcp/outbox.h"

namespace weft {

// One thread sends and receives, while a Resumer's may call too. No call blocks.
class Wire {
 public:
  // How far one end has got. A byte's position counts from the wire's start.
  struct Progress {
    // Either end may offer a new socket, and the offer with the highest number wins.
    uint64_t offer = 0;
    uint64_t attached = 0;  // The latest offer whose socket it has gone on with.
    uint64_t received = 0;
    uint64_t oldest = 0;   // The first byte that it can send again.
    uint64_t written = 0;  // Always where some call to Send ended.
  };

  explicit Wire(Fd socket) : socket_(std::move(socket)) {}

  // Takes all of `parts`, and keeps what the socket has no room for. These three throw LinkError
  // once the wire is lost, but Receive only after all that had arrived.
  void Send(std::span<const Bytes> parts);
  // Sends more of what was kept, and returns whether all has gone.
  bool Flush();
  size_t Receive(MutableBytes first, MutableBytes second = {});

  // Whether it is all with the kernel. This may be out of date if a Resumer is at work.
  bool flushed() const { return flushed_.load(std::memory_order_relaxed); }
  // Whether Receive has something to give or to throw that no socket will show.
  bool has_news() const { return has_news_; }
  // How many bytes the peer's host has yet to acknowledge. Very many while it has no socket.
  uint64_t Outstanding() const;
  // What to poll, which is nothing while it has no socket. `waker` then tells of a change.
  pollfd Watch(short events) const;
  void SetWaker(std::shared_ptr<Waker> waker);
  // As weft::LimitUnsent, for every socket that it will have.
  void LimitUnsent(int size);
  // Gives up a socket whose peer's host has been silent for too long.
  void CheckHealth();
  // For a socket that is to go on in another role. Nothing may be left to send.
  Fd Release();

  // Has the peer asked, over another connection, how much it has written.
  void AskPeer();
  // Whether it has answered the latest AskPeer, and Receive has given all of that.
  bool HasCaughtUp() const;

  // The rest is for a Resumer.

  // From now on a socket that ends wakes `resumer`, and the wire waits for another. Small
  // writes stay in `history` bytes even once acknowledged, since a proxy may have done that.
  void MakeResumable(std::shared_ptr<Waker> resumer, size_t history);
  // Gives up a socket that has been reset, and sends more of what has to be sent again.
  // One that nobody ever reads also gives up a socket that the peer has closed.
  void Attend(bool is_read);
  bool is_resending() const;
  // Why it is waiting for a socket, if it is.
  std::optional<LinkError> fault() const;
  bool is_lost() const;
  // In good order, and not by a reset.
  bool is_closed_by_peer() const;
  bool is_deciding() const;
  Progress progress() const;

  // Makes an offer above `beaten`, unless it needs no socket. The two ends have different `parity`.
  std::optional<Progress> MakeOffer(uint64_t beaten, bool parity);
  // Lets go of its socket for the peer's offer, unless it knows of a later one.
  bool TakeOffer(const Progress& theirs);
  // Follows each of those two, whatever came of it. Until then the peer may have gone on with that
  // offer's socket, which must not be passed over, since it has acknowledged what the peer sent.
  void EndOffer(uint64_t offer);
  // Goes on, from the byte that the peer lacks. Returns false if a later offer has overtaken this.
  bool Attach(Fd socket, uint64_t offer, uint64_t position);
  // Ends it, unless it has found a socket meanwhile.
  void Lose(const LinkError& why);

  // The number of an AskPeer that has yet to be put to the peer, once. Otherwise 0.
  uint64_t TakeQuestion();
  void Answer(uint64_t question, uint64_t written);

 private:
  // These need the mutex.
  void Push(std::span<const Bytes> parts);
  void Break(const LinkError& why);
  void NoteChange();

  mutable std::mutex mutex_;
  Fd socket_;
  std::shared_ptr<Waker> waker_, resumer_;
  std::optional<LinkError> fault_, lost_;
  uint64_t offer_ = 0, attached_ = 0;
  bool is_deciding_ = false;  // On `offer_`.

  int most_unsent_ = 0;  // 0 is the system's limit.
  Outbox outbox_;
  uint64_t sent_ = 0;
  uint64_t acknowledged_ = 0;  // When the kernel was last asked.
  uint64_t resend_until_ = 0;
  std::atomic<bool> flushed_{true};

  uint64_t received_ = 0;
  // What earlier sockets still held, and how much of that has been given out.
  std::vector<std::byte> rescued_;
  size_t rescued_taken_ = 0;
  std::atomic<bool> has_news_{false};

  uint64_t questions_ = 0, questions_taken_ = 0;
  std::optional<uint64_t> peer_written_;
};

}  // namespace weft
