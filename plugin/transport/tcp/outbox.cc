#include "transport/tcp/outbox.h"

#include <algorithm>

namespace weft {

bool Outbox::Fits(size_t size, uint64_t needed) const {
  return end_ - std::max(needed, begin()) + size <= capacity_;
}

void Outbox::Append(Bytes bytes, uint64_t needed) {
  if (bytes.empty()) return;
  if (size_ + bytes.size() > capacity_ && (capacity_ < least_ || !Fits(bytes.size(), needed))) {
    const size_t capacity = std::max(size_ + bytes.size(), capacity_ + capacity_ / 2);
    auto ring = std::make_unique_for_overwrite<std::byte[]>(capacity);
    const auto [first, second] = From(begin());
    std::ranges::copy(second, std::ranges::copy(first, ring.get()).out);
    ring_ = std::move(ring);
    capacity_ = capacity;
    next_ = size_;
  }
  const size_t first = std::min(bytes.size(), capacity_ - next_);
  std::copy_n(bytes.data(), first, ring_.get() + next_);
  std::copy_n(bytes.data() + first, bytes.size() - first, ring_.get());
  next_ += bytes.size();
  if (next_ >= capacity_) next_ -= capacity_;
  size_ = std::min(size_ + bytes.size(), capacity_);
  end_ += bytes.size();
}

void Outbox::Skip(size_t size) {
  if (size == 0) return;
  end_ += size;
  next_ = size_ = 0;
}

std::array<Bytes, 2> Outbox::From(uint64_t position) const {
  const size_t size = end_ - position, second = std::min(size, next_), first = size - second;
  return {Bytes(ring_.get() + capacity_ - first, first),
          Bytes(ring_.get() + next_ - second, second)};
}

}  // namespace weft
