// A copy of the latest bytes of a stream. A position counts bytes from the stream's start.
#pragma once

#include <array>
#include <memory>

#include "base/types.h"

namespace weft {

class Outbox {
 public:
  uint64_t begin() const { return end_ - size_; }
  uint64_t end() const { return end_; }

  // Older bytes make way for new ones only once it holds this many.
  void KeepAtLeast(size_t size) { least_ = size; }

  // Whether `size` more bytes fit as it is, beside those from `needed` on.
  bool Fits(size_t size, uint64_t needed) const;
  // Grows rather than lose a byte from `needed` on.
  void Append(Bytes bytes, uint64_t needed);
  // The stream goes on by `size` bytes that aren't kept, which makes the earlier ones useless.
  void Skip(size_t size);

  // The bytes from `position` to the end, in two pieces.
  std::array<Bytes, 2> From(uint64_t position) const;

 private:
  std::unique_ptr<std::byte[]> ring_;
  size_t capacity_ = 0;
  size_t least_ = 0;
  size_t next_ = 0;  // Where the byte at `end_` will go.
  size_t size_ = 0;
  uint64_t end_ = 0;
};

}  // namespace weft
