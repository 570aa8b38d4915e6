#include "transport/rdma/rings.h"

#include <sys/mman.h>

#include <atomic>
#include <bit>

namespace weft::rdma {
namespace {

// Links open on first use, so nobody knows how many there will be. Each takes at most this part of
// what is left under the limit, with which 8 MiB is enough for about 90.
constexpr size_t kParts = 16;

std::atomic<size_t> locked_bytes{0};

size_t FairRingSize() {
  const size_t limit = LockedMemoryLimit();
  const size_t left = limit - std::min(limit, locked_bytes.load());
  return std::clamp(std::bit_floor(left / kParts / 2), kSmallestRing, kLargestRing);
}

}  // namespace

Rings::Rings(ibv_pd* domain) : size_(FairRingSize()) {
  // Other libraries lock memory too, so less may be left than it seems.
  for (;; size_ /= 2) {
    const size_t bytes = 2 * size_;
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) ThrowCannot("map memory for an RDMA link", errno);
    locked_bytes += bytes;
    memory_ = {static_cast<std::byte*>(memory), Unmap{bytes}};
    region_.reset(
        Verbs().reg_mr(domain, memory, bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
    if (region_ != nullptr) return;
    const int error = errno;
    memory_.reset();
    if ((error != ENOMEM && error != EPERM) || LockedMemoryLimit() == SIZE_MAX) {
      ThrowCannot("register memory with the RDMA adapter", error);
    }
    if (size_ == kSmallestRing) {
      throw RdmaUnavailable("an RDMA link needs ", bytes,
                            " bytes of locked memory, and the others ", "hold ",
                            locked_bytes.load(), ". ", LockedMemoryAdvice());
    }
  }
}

void Rings::Unmap::operator()(std::byte* memory) const {
  munmap(memory, bytes);
  locked_bytes -= bytes;
}

}  // namespace weft::rdma
