#include "collectives/reduce.h"

#include <bit>
#include <cstring>
#include <limits>
#include <type_traits>

namespace weft {
namespace {

template <typename T>
struct Complex {
  T real, imaginary;
};

template <typename T>
[[gnu::always_inline]] inline T Canonical(T value) {
  return value != value ? std::numeric_limits<T>::quiet_NaN() : value;
}

template <Reducer kOp, typename T>
  requires std::is_integral_v<T>
[[gnu::always_inline]] inline T Combine(T a, T b) {
  // Unsigned and at least as wide as int, so that overflow wraps.
  using Wide = std::make_unsigned_t<decltype(+a)>;
  if constexpr (kOp == Reducer::kSum) return static_cast<Wide>(a) + static_cast<Wide>(b);
  if constexpr (kOp == Reducer::kProduct) return static_cast<Wide>(a) * static_cast<Wide>(b);
  if constexpr (kOp == Reducer::kMin) return a < b ? a : b;
  if constexpr (kOp == Reducer::kMax) return a > b ? a : b;
  if constexpr (kOp == Reducer::kAnd) return a & b;
  if constexpr (kOp == Reducer::kOr) return a | b;
  if constexpr (kOp == Reducer::kXor) return a ^ b;
}

template <Reducer kOp, typename T>
  requires std::is_floating_point_v<T>
[[gnu::always_inline]] inline T Combine(T a, T b) {
  if constexpr (kOp == Reducer::kSum) {
    return Canonical(a + b);
  } else if constexpr (kOp == Reducer::kProduct) {
    return Canonical(a * b);
  } else {
    // Choose both ways round. The two differ only for zeros of opposite sign.
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    constexpr bool kIsMin = kOp == Reducer::kMin;
    const Bits x = std::bit_cast<Bits>((kIsMin ? a < b : a > b) ? a : b);
    const Bits y = std::bit_cast<Bits>((kIsMin ? b < a : b > a) ? b : a);
    const T chosen = std::bit_cast<T>(kIsMin ? x | y : x & y);
    return __builtin_isunordered(a, b) ? std::numeric_limits<T>::quiet_NaN() : chosen;
  }
}

template <Reducer kOp, typename T>
[[gnu::always_inline]] inline Complex<T> Combine(Complex<T> a, Complex<T> b) {
  if constexpr (kOp == Reducer::kSum) {
    return {Canonical(a.real + b.real), Canonical(a.imaginary + b.imaginary)};
  } else {
    return {Canonical(a.real * b.real - a.imaginary * b.imaginary),
            Canonical(a.real * b.imaginary + a.imaginary * b.real)};
  }
}

template <Reducer kOp, typename T>
[[gnu::always_inline]] inline void Loop(std::byte* out, const std::byte* a, const std::byte* b,
                                        size_t count) {
#if defined(__clang__)
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (size_t i = 0; i < count; ++i) {
    T x, y;
    std::memcpy(&x, a + i * sizeof(T), sizeof(T));
    std::memcpy(&y, b + i * sizeof(T), sizeof(T));
    const T result = Combine<kOp>(x, y);
    std::memcpy(out + i * sizeof(T), &result, sizeof(T));
  }
}

// SSE2 on x86-64, NEON on Arm.
template <Reducer kOp, typename T>
void Baseline(std::byte* out, const std::byte* a, const std::byte* b, size_t count) {
  Loop<kOp, T>(out, a, b, count);
}

#if defined(__x86_64__)
// FMA is left out because it would make a complex product depend on the order of its operands.
template <Reducer kOp, typename T>
[[gnu::target("avx2")]] void Avx2(std::byte* out, const std::byte* a, const std::byte* b,
                                  size_t count) {
  Loop<kOp, T>(out, a, b, count);
}

// A whole line in each load keeps twice as many on their way from the peer's cache.
template <Reducer kOp, typename T>
[[gnu::target("avx512f,avx512bw,avx512dq")]] void Avx512(std::byte* out, const std::byte* a,
                                                         const std::byte* b, size_t count) {
  Loop<kOp, T>(out, a, b, count);
}
#endif

template <Reducer kOp, typename T>
Kernel Best() {
#if defined(__x86_64__)
  // AVX-512 includes FMA. Processors from before its VBMI2 lower their clock for it.
  if constexpr (std::is_arithmetic_v<T> || kOp == Reducer::kSum) {
    if (__builtin_cpu_supports("avx512vbmi2")) return {Avx512<kOp, T>, sizeof(T)};
  }
  if (__builtin_cpu_supports("avx2")) return {Avx2<kOp, T>, sizeof(T)};
#endif
  return {Baseline<kOp, T>, sizeof(T)};
}

template <typename T>
Kernel ForType(Reducer reducer) {
  if (reducer == Reducer::kSum) return Best<Reducer::kSum, T>();
  if (reducer == Reducer::kProduct) return Best<Reducer::kProduct, T>();
  if constexpr (std::is_arithmetic_v<T>) {
    if (reducer == Reducer::kMin) return Best<Reducer::kMin, T>();
    if (reducer == Reducer::kMax) return Best<Reducer::kMax, T>();
  }
  if constexpr (std::is_integral_v<T>) {
    if (reducer == Reducer::kAnd) return Best<Reducer::kAnd, T>();
    if (reducer == Reducer::kOr) return Best<Reducer::kOr, T>();
    if (reducer == Reducer::kXor) return Best<Reducer::kXor, T>();
  }
  return {};
}

}  // namespace

Kernel FindKernel(Reducer reducer, DType dtype) {
  switch (dtype) {
      // clang-format off
    case DType::kS8: return ForType<int8_t>(reducer);
    case DType::kS16: return ForType<int16_t>(reducer);
    case DType::kS32: return ForType<int32_t>(reducer);
    case DType::kS64: return ForType<int64_t>(reducer);
    case DType::kU8: return ForType<uint8_t>(reducer);
    case DType::kU16: return ForType<uint16_t>(reducer);
    case DType::kU32: return ForType<uint32_t>(reducer);
    case DType::kU64: return ForType<uint64_t>(reducer);
    case DType::kF32: return ForType<float>(reducer);
    case DType::kF64: return ForType<double>(reducer);
    case DType::kC64: return ForType<Complex<float>>(reducer);
    case DType::kC128: return ForType<Complex<double>>(reducer);
    default: return {};
      // clang-format on
  }
}

}  // namespace weft
