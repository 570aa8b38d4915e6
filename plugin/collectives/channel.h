// Frames over one link. A launch may be given up in the middle of a frame; the channel keeps the
// stream in step, so that the next launch starts clean.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <utility>

#include "collectives/frame.h"
#include "collectives/transfer.h"
#include "transport/link.h"

namespace weft {

class Channel {
 public:
  explicit Channel(std::unique_ptr<Link> link) : link_(std::move(link)) {}

  Link& link() { return *link_; }
  Transport transport() const { return link_->transport(); }

  // Sends what it can of `send`. Returns whether anything moved.
  bool Push(const Tag& tag, const std::string& label, Send& send, Stamp stamp = {});
  // Keeps a copy of the rest of a half-sent frame, to go out before the next one.
  void AbandonSend(const Send& send);

  // The header of the frame now arriving, or null if it hasn't all come.
  const FrameHeader* Incoming();
  // Whether it is the first time that this is asked of that frame.
  bool IsNewFrame() { return std::exchange(in_new_, false); }
  const std::string& incoming_label() const { return in_label_; }
  // Takes what it can of that frame into `receive`. Returns whether anything moved.
  bool Pull(Receive& receive);
  // Throws away what it can of that frame. Returns whether anything moved.
  bool Discard();

  // Any thread may read these.
  uint64_t bytes_sent() const { return bytes_sent_.load(std::memory_order_relaxed); }
  uint64_t bytes_received() const { return bytes_received_.load(std::memory_order_relaxed); }

 private:
  using Prefix = std::array<std::byte, sizeof(FrameHeader) + kMaxLabel>;

  bool FillPrefix(size_t size);
  // These return the bytes taken from the link. `receive.done` moves by whole elements.
  size_t ReduceFromLink(Receive& receive, size_t allowed);
  size_t ReduceInResult(Receive& receive, size_t allowed);
  void Took(size_t size);

  std::unique_ptr<Link> link_;
  std::atomic<uint64_t> bytes_sent_{0};
  std::atomic<uint64_t> bytes_received_{0};

  std::vector<std::byte> backlog_;
  std::string out_label_;
  Prefix out_prefix_;
  Bytes out_head_;             // What is left to send of the header and label,
  size_t out_left_ = 0;        // and of the payload.
  bool out_flushing_ = false;  // The link has accepted all of the current message.

  Prefix in_prefix_;
  size_t in_prefix_size_ = 0;
  FrameHeader in_header_;
  std::string in_label_;
  bool in_open_ = false;
  bool in_new_ = false;
  size_t in_left_ = 0;
  // The first bytes of an element that the stream has split.
  std::array<std::byte, kLargestElement> split_;
  size_t split_size_ = 0;
};

}  // namespace weft
