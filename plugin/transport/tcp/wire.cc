#include "transport/tcp/wire.h"

namespace weft {
namespace {

// Copying this much costs about as little as asking the kernel whether there is any need.
constexpr size_t kSmallWrite = 16 << 10;

}  // namespace

void Wire::Send(std::span<const Bytes> parts) {
  std::lock_guard lock(mutex_);
  const uint64_t start = outbox_.end();
  if (sent_ == start) Push(parts);
  if (lost_) throw *lost_;
  size_t size = 0;
  for (const Bytes part : parts) size += part.size();
  if (!resumer_) {
    acknowledged_ = sent_;
  } else if (socket_ && (size > kSmallWrite || !outbox_.Fits(size, acknowledged_))) {
    acknowledged_ = std::max(acknowledged_, sent_ - std::min(sent_, Unacknowledged(socket_)));
  }
  size_t skip = resumer_ && size <= kSmallWrite ? 0 : std::max(acknowledged_, start) - start;
  outbox_.Skip(skip);
  for (const Bytes part : parts) {
    const size_t skipped = std::min(skip, part.size());
    outbox_.Append(part.subspan(skipped), acknowledged_);
    skip -= skipped;
  }
  flushed_.store(sent_ == outbox_.end(), std::memory_order_relaxed);
}

bool Wire::Flush() {
  if (flushed()) return true;
  std::lock_guard lock(mutex_);
  Push(outbox_.From(sent_));
  if (lost_) throw *lost_;
  flushed_ = socket_ && sent_ == outbox_.end();
  return flushed_;
}

void Wire::Push(std::span<const Bytes> parts) {
  try {
    if (socket_) sent_ += SendSome(socket_, parts);
  } catch (const LinkError& error) {
    Break(error);
  }
}

size_t Wire::Receive(MutableBytes first, MutableBytes second) {
  std::lock_guard lock(mutex_);
  if (rescued_.empty() && socket_) {
    try {
      const size_t size = ReceiveSome(socket_, first, second);
      received_ += size;
      return size;
    } catch (const LinkError& error) {
      Break(error);
    }
  }
  if (rescued_.empty() && lost_) throw *lost_;
  const size_t before = rescued_taken_;
  for (const MutableBytes into : {first, second}) {
    const size_t size = std::min(into.size(), rescued_.size() - rescued_taken_);
    std::copy_n(rescued_.begin() + rescued_taken_, size, into.begin());
    rescued_taken_ += size;
  }
  const size_t size = rescued_taken_ - before;
  if (rescued_taken_ == rescued_.size()) {
    rescued_ = std::vector<std::byte>();
    rescued_taken_ = 0;
    has_news_ = lost_.has_value();
  }
  return size;
}

void Wire::Break(const LinkError& why) {
  try {
    std::byte piece[16 << 10];
    while (const size_t size = ReceiveSome(socket_, piece)) {
      rescued_.insert(rescued_.end(), piece, piece + size);
      received_ += size;
    }
  } catch (const LinkError&) {
    // That was all.
  }
  socket_ = Fd();
  acknowledged_ = outbox_.begin();  // Nothing more may be forgotten until the peer has spoken.
  (resumer_ ? fault_ : lost_) = why;
  NoteChange();
}

void Wire::NoteChange() {
  flushed_ = false;
  has_news_ = lost_ || !rescued_.empty();
  if (waker_) waker_->Wake();
  if (resumer_) resumer_->Wake();
}

uint64_t Wire::Outstanding() const {
  std::lock_guard lock(mutex_);
  return socket_ ? Unacknowledged(socket_) + (outbox_.end() - sent_) : UINT64_MAX;
}

pollfd Wire::Watch(short events) const {
  std::lock_guard lock(mutex_);
  return {socket_.get(), events, 0};
}

void Wire::SetWaker(std::shared_ptr<Waker> waker) {
  std::lock_guard lock(mutex_);
  waker_ = std::move(waker);
}

void Wire::LimitUnsent(int size) {
  std::lock_guard lock(mutex_);
  weft::LimitUnsent(socket_, most_unsent_ = size);
}

void Wire::CheckHealth() {
  std::lock_guard lock(mutex_);
  try {
    if (socket_) CheckNotSilent(socket_);
  } catch (const LinkError& error) {
    Break(error);
  }
}

Fd Wire::Release() {
  std::lock_guard lock(mutex_);
  if (lost_) throw *lost_;
  lost_ = LinkError::Closed();
  return std::exchange(socket_, Fd());
}

void Wire::AskPeer() {
  std::lock_guard lock(mutex_);
  ++questions_;
  peer_written_.reset();
}

bool Wire::HasCaughtUp() const {
  std::lock_guard lock(mutex_);
  return peer_written_ && received_ - (rescued_.size() - rescued_taken_) >= *peer_written_;
}

uint64_t Wire::TakeQuestion() {
  std::lock_guard lock(mutex_);
  return std::exchange(questions_taken_, questions_) == questions_ ? 0 : questions_;
}

void Wire::Answer(uint64_t question, uint64_t written) {
  std::lock_guard lock(mutex_);
  if (question == questions_) peer_written_ = written;
}

void Wire::MakeResumable(std::shared_ptr<Waker> resumer, size_t history) {
  std::lock_guard lock(mutex_);
  resumer_ = std::move(resumer);
  outbox_.KeepAtLeast(history);
}

void Wire::Attend(bool is_read) {
  std::lock_guard lock(mutex_);
  try {
    if (socket_ && !is_read && IsClosedByPeer(socket_)) throw LinkError::Closed();
    if (socket_) CheckNotReset(socket_);
  } catch (const LinkError& error) {
    Break(error);
  }
  if (sent_ >= resend_until_) return;
  Push(outbox_.From(sent_));
}

bool Wire::is_resending() const {
  std::lock_guard lock(mutex_);
  return socket_ && sent_ < resend_until_;
}

std::optional<LinkError> Wire::fault() const {
  std::lock_guard lock(mutex_);
  return fault_;
}

bool Wire::is_lost() const {
  std::lock_guard lock(mutex_);
  return lost_.has_value();
}

bool Wire::is_closed_by_peer() const {
  std::lock_guard lock(mutex_);
  if (socket_) return IsClosedByPeer(socket_);
  return fault_ && fault_->kind() == LinkError::Kind::kClosed && !fault_->is_reset();
}

bool Wire::is_deciding() const {
  std::lock_guard lock(mutex_);
  return is_deciding_;
}

Wire::Progress Wire::progress() const {
  std::lock_guard lock(mutex_);
  return {offer_, attached_, received_, outbox_.begin(), outbox_.end()};
}

std::optional<Wire::Progress> Wire::MakeOffer(uint64_t beaten, bool parity) {
  std::lock_guard lock(mutex_);
  if (!fault_ || is_deciding_) return std::nullopt;
  is_deciding_ = true;
  offer_ = (std::max(offer_, beaten) / 2 + 1) * 2 + parity;
  return Progress{offer_, attached_, received_, outbox_.begin(), outbox_.end()};
}

bool Wire::TakeOffer(const Progress& theirs) {
  std::lock_guard lock(mutex_);
  if (lost_ || theirs.offer <= offer_ || (is_deciding_ && theirs.attached == offer_)) return false;
  offer_ = theirs.offer;
  is_deciding_ = true;
  if (socket_) Break(LinkError::Reset());
  return true;
}

void Wire::EndOffer(uint64_t offer) {
  std::lock_guard lock(mutex_);
  if (offer == offer_) is_deciding_ = false;
}

bool Wire::Attach(Fd socket, uint64_t offer, uint64_t position) {
  std::lock_guard lock(mutex_);
  if (!fault_ || offer != offer_) return false;
  if (position < outbox_.begin() || position > outbox_.end()) return false;
  socket_ = std::move(socket);
  weft::LimitUnsent(socket_, most_unsent_);
  attached_ = offer;
  fault_.reset();
  sent_ = acknowledged_ = position;
  resend_until_ = outbox_.end();
  NoteChange();
  return true;
}

void Wire::Lose(const LinkError& why) {
  std::lock_guard lock(mutex_);
  if (!fault_) return;
  fault_.reset();
  lost_ = why;
  NoteChange();
}

}  // namespace weft
