// A link's registered memory: a ring that the peer writes into, and one to send from.
#pragma once

#include "transport/rdma/verbs.h"

namespace weft::rdma {

// A ring's size is a power of two in this range.
inline constexpr size_t kSmallestRing = 8 << 10;
inline constexpr size_t kLargestRing = 1 << 20;

class Rings {
 public:
  // As large as the limit on locked memory allows, leaving room for links to come. Throws
  // RdmaUnavailable if even the smallest don't fit.
  explicit Rings(ibv_pd* domain);

  size_t size() const { return size_; }
  std::byte* incoming() const { return memory_.get(); }
  std::byte* outgoing() const { return memory_.get() + size_; }
  const ibv_mr& region() const { return *region_; }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* memory) const;
  };

  size_t size_;
  std::unique_ptr<std::byte, Unmap> memory_;
  Handle<ibv_mr> region_;  // After the memory, so that it ends first.
};

}  // namespace weft::rdma
