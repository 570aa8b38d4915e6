#include "collectives/channel.h"

#include <cstring>

namespace weft {
namespace {

constexpr size_t kCacheLine = 64;
// This much is still in the cache when it has been read.
constexpr size_t kInCache = 256 << 10;

void Apply(Receive& receive, const std::byte* from, size_t count) {
  const size_t element = receive.kernel.element_size;
  // The stream is cut anywhere, and stores that straddle cache lines are slow.
  const size_t ragged = -reinterpret_cast<uintptr_t>(receive.data + receive.done) % kCacheLine;
  const size_t first = count > kCacheLine ? ragged / element : 0;
  for (const size_t part : {first, count - first}) {
    if (part == 0) continue;
    receive.kernel.apply(receive.data + receive.done, receive.operand + receive.done, from, part);
    receive.done += part * element;
    from += part * element;
  }
}

// Only one thread writes a counter, so it needs no locked instruction.
void Count(std::atomic<uint64_t>& counter, size_t size) {
  counter.store(counter.load(std::memory_order_relaxed) + size, std::memory_order_relaxed);
}

}  // namespace

bool Channel::Push(const Tag& tag, const std::string& label, Send& send, Stamp stamp) {
  if (!backlog_.empty()) {
    const size_t sent = link_->Send({}, backlog_);
    backlog_.erase(backlog_.begin(), backlog_.begin() + sent);
    return sent > 0;
  }
  if (out_flushing_) {
    send.complete = link_->Flush();
    out_flushing_ = !send.complete;
    return send.complete;
  }
  if (!link_->Flush()) return false;
  if (out_head_.empty() && out_left_ == 0) {
    out_left_ = std::min(send.Allowed(), kMaxFramePayload);
    if (out_left_ == 0 && send.size > 0) return false;
    FrameHeader header{
        .payload_size = static_cast<uint32_t>(out_left_), .tag = tag, .stamp = stamp};
    if (label != out_label_) {
      out_label_ = label;
      header.label_size = std::min(label.size(), kMaxLabel);
      std::memcpy(out_prefix_.data() + sizeof(header), label.data(), header.label_size);
    }
    std::memcpy(out_prefix_.data(), &header, sizeof(header));
    out_head_ = Bytes(out_prefix_).first(sizeof(header) + header.label_size);
  }
  const Bytes body(send.data + send.done, out_left_);
  const size_t sent = send.lends ? link_->Lend(out_head_, body) : link_->Send(out_head_, body);
  const size_t of_head = std::min(sent, out_head_.size());
  out_head_ = out_head_.subspan(of_head);
  out_left_ -= sent - of_head;
  send.done += sent - of_head;
  if (out_head_.empty() && send.done == send.size) {
    send.complete = link_->flushed();
    out_flushing_ = !send.complete;
  }
  Count(bytes_sent_, sent - of_head);
  return sent > 0;
}

void Channel::AbandonSend(const Send& send) {
  backlog_.insert(backlog_.end(), out_head_.begin(), out_head_.end());
  const std::byte* const rest = send.data + send.done;
  backlog_.insert(backlog_.end(), rest + link_->Recall(), rest + out_left_);
  out_head_ = {};
  out_left_ = 0;
  out_flushing_ = false;
}

bool Channel::FillPrefix(size_t size) {
  while (in_prefix_size_ < size) {
    const size_t got = link_->Read(MutableBytes(in_prefix_).first(size).subspan(in_prefix_size_));
    if (got == 0) return false;
    in_prefix_size_ += got;
  }
  return true;
}

const FrameHeader* Channel::Incoming() {
  if (in_open_) return &in_header_;
  if (!FillPrefix(sizeof(FrameHeader))) return nullptr;
  std::memcpy(&in_header_, in_prefix_.data(), sizeof(FrameHeader));
  if (in_header_.magic != FrameHeader::kMagic || in_header_.label_size > kMaxLabel ||
      in_header_.payload_size > kMaxFramePayload) {
    throw LinkError(LinkError::Kind::kProtocol, "sent a corrupt frame");
  }
  if (in_header_.label_size > 0) {
    if (!FillPrefix(sizeof(FrameHeader) + in_header_.label_size)) return nullptr;
    in_label_.assign(reinterpret_cast<const char*>(in_prefix_.data()) + sizeof(FrameHeader),
                     in_header_.label_size);
  }
  in_prefix_size_ = 0;
  in_left_ = in_header_.payload_size;
  in_open_ = in_new_ = true;
  return &in_header_;
}

bool Channel::Pull(Receive& receive) {
  if (in_left_ + split_size_ > receive.size - receive.done) {
    throw LinkError(LinkError::Kind::kProtocol, "sent more data than this collective has");
  }
  const size_t allowed = receive.Allowed();
  size_t got = 0;
  if (receive.kernel.apply != nullptr) {
    const bool in_result = link_->PeekCopies() && receive.data != receive.operand;
    if (allowed >= receive.kernel.element_size && in_left_ > 0) {
      got = in_result ? ReduceInResult(receive, allowed) : ReduceFromLink(receive, allowed);
    }
  } else if (const size_t wanted = std::min(allowed, in_left_); wanted > 0) {
    got = link_->Read({receive.data + receive.done, wanted});
    receive.done += got;
  }
  Took(got);
  receive.complete = !in_open_ && receive.done == receive.size;
  return got > 0 || !in_open_;
}

size_t Channel::ReduceFromLink(Receive& receive, size_t allowed) {
  const size_t element = receive.kernel.element_size;
  const Bytes ready = link_->Peek();
  size_t size = std::min(ready.size(), in_left_);
  if (size == 0) return 0;
  if (split_size_ > 0 || size < element) {
    size = std::min(size, element - split_size_);
    std::memcpy(split_.data() + split_size_, ready.data(), size);
    split_size_ = (split_size_ + size) % element;
    if (split_size_ == 0) Apply(receive, split_.data(), 1);
  } else {
    const size_t count = std::min(size, allowed) / element;
    Apply(receive, ready.data(), count);
    size = count * element;
  }
  link_->Consume(size);
  return size;
}

// The bytes land where their result will be, which leaves one buffer fewer to keep in the cache.
size_t Channel::ReduceInResult(Receive& receive, size_t allowed) {
  const size_t element = receive.kernel.element_size;
  std::byte* const place = receive.data + receive.done;
  const size_t size =
      link_->Read({place + split_size_, std::min({allowed - split_size_, in_left_, kInCache})});
  Apply(receive, place, (split_size_ + size) / element);
  split_size_ = (split_size_ + size) % element;
  return size;
}

bool Channel::Discard() {
  split_size_ = 0;
  const size_t size = in_left_ == 0 ? 0 : std::min(link_->Peek().size(), in_left_);
  link_->Consume(size);
  Took(size);
  return size > 0 || !in_open_;
}

void Channel::Took(size_t size) {
  in_left_ -= size;
  in_open_ = in_left_ > 0;
  Count(bytes_received_, size);
}

}  // namespace weft
