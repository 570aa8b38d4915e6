// Element-wise reductions.
#pragma once

#include <cstddef>
#include <cstdint>

namespace weft {

// kBytes is for data that is only moved. The compiler widens every other type to one of these.
enum class DType : uint8_t {
  kBytes,
  kS8,
  kS16,
  kS32,
  kS64,
  kU8,
  kU16,
  kU32,
  kU64,
  kF32,
  kF64,
  kC64,
  kC128
};
enum class Reducer : uint8_t { kNone, kSum, kProduct, kMin, kMax, kAnd, kOr, kXor };

inline constexpr size_t kLargestElement = 16;

// Every kernel is commutative to the last bit: a NaN result is always the same NaN, and -0 is less
// than +0. So two replicas that combine the same pair in opposite order agree.
struct Kernel {
  // out[i] = a[i] op b[i]. `out` may be `a` or `b`. No pointer needs any alignment.
  void (*apply)(std::byte* out, const std::byte* a, const std::byte* b, size_t count) = nullptr;
  size_t element_size = 1;
};

// `apply` is null if there is no kernel for this pair.
Kernel FindKernel(Reducer reducer, DType dtype);

}  // namespace weft
