// A checksum is the remainder of the message, as a polynomial, after division by a fixed one. So a
// message can be cut into lanes that are summed apart, and each lane's sum then multiplied by the
// power of x for the bytes that follow it. One chain of crc32 instructions would wait for itself,
// and leave the carry-less multiplier idle.
#include "base/crc32c.h"

#include <algorithm>
#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_acle.h>
#include <sys/auxv.h>
#endif

namespace weft {
namespace {

// The top bit is the coefficient of x^0.
constexpr uint32_t TimesX(uint32_t value, size_t times) {
  for (; times > 0; --times) value = value >> 1 ^ (value & 1 ? 0x82f63b78 : 0);
  return value;
}

uint32_t ByTable(uint32_t crc, Bytes bytes) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < table.size(); ++byte) table[byte] = TimesX(byte, 8);
    return table;
  }();
  for (const std::byte byte : bytes) crc = crc >> 8 ^ kTable[(crc ^ uint32_t(byte)) & 0xff];
  return crc;
}

[[maybe_unused]] uint64_t WordAt(const std::byte* place) {
  uint64_t word;
  std::memcpy(&word, place, sizeof(word));
  return word;
}

#if defined(__x86_64__)

#define WEFT_NARROW __attribute__((target("sse4.2,pclmul")))
#define WEFT_WIDE __attribute__((target("sse4.2,pclmul,avx512f,vpclmulqdq")))

constexpr uint32_t PowerOfX(size_t exponent) { return TimesX(1u << 31, exponent); }

// In one turn of a loop, each lane takes this many bytes, and the vectors that many.
constexpr size_t kLaneStep = 40;
constexpr size_t kVectorStep = 256;
constexpr size_t kLanes = 6;
constexpr size_t kLargestBlock = 64 << 10;

template <size_t kTurns>
struct Lanes {
  static constexpr size_t kLength = kTurns * kLaneStep;

  [[gnu::always_inline]] WEFT_NARROW void Turn() {
#pragma GCC unroll 8
    for (size_t offset = 0; offset < kLaneStep; offset += 8) {
#pragma GCC unroll 8
      for (size_t lane = 0; lane < kLanes; ++lane) {
        sums[lane] = _mm_crc32_u64(sums[lane], WordAt(next + lane * kLength + offset));
      }
    }
    next += kLaneStep;
  }

  // `crc` is the sum of what lies before the first lane.
  [[gnu::always_inline]] WEFT_NARROW uint32_t After(uint32_t crc) const {
    constexpr uint32_t kPastLane = PowerOfX(8 * kLength - 33);  // Multiplying and reducing add 33.
#pragma GCC unroll 8
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const __m128i product =
          _mm_clmulepi64_si128(_mm_cvtsi32_si128(crc), _mm_cvtsi32_si128(kPastLane), 0);
      crc = _mm_crc32_u64(0, _mm_cvtsi128_si64(product)) ^ sums[lane];
    }
    return crc;
  }

  const std::byte* next;
  uint64_t sums[kLanes] = {};
};

WEFT_NARROW uint32_t InOneChain(uint32_t crc, Bytes bytes) {
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) crc = _mm_crc32_u64(crc, WordAt(&bytes[0]));
  for (const std::byte byte : bytes) crc = _mm_crc32_u8(crc, uint8_t(byte));
  return crc;
}

// These two take blocks of nearly `kMost` bytes, and then ever smaller ones. With a block's size
// known, its lanes need no register each for their addresses.
template <size_t kMost = kLargestBlock>
WEFT_NARROW uint32_t InLanes(uint32_t crc, Bytes bytes) {
  constexpr size_t kTurns = kMost / (kLanes * kLaneStep), kBlock = kTurns * kLanes * kLaneStep;
  for (; bytes.size() >= kBlock; bytes = bytes.subspan(kBlock)) {
    Lanes<kTurns> lanes{bytes.data()};
    for (size_t turn = 0; turn < kTurns; ++turn) lanes.Turn();
    crc = lanes.After(crc);
  }
  if constexpr (kTurns >= 4) return InLanes<kMost / 4>(crc, bytes);
  return InOneChain(crc, bytes);
}

// Adds to `later` what has the same remainder as `sum` does, `kDistance` bytes before it.
template <size_t kDistance>
[[gnu::always_inline]] WEFT_WIDE inline __m512i Fold(__m512i sum, __m512i later) {
  constexpr int64_t kFirst = PowerOfX(8 * kDistance + 31), kSecond = PowerOfX(8 * kDistance - 33);
  const __m512i factors = _mm512_set4_epi64(kSecond, kFirst, kSecond, kFirst);
  constexpr int kXorOfAll = 0x96;
  return _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(sum, factors, 0x00),
                                   _mm512_clmulepi64_epi128(sum, factors, 0x11), later, kXorOfAll);
}

template <size_t kMost = kLargestBlock>
WEFT_WIDE uint32_t InVectorsAndLanes(uint32_t crc, Bytes bytes) {
  constexpr size_t kTurn = kVectorStep + kLanes * kLaneStep, kTurns = kMost / kTurn;
  for (; bytes.size() >= kTurns * kTurn; bytes = bytes.subspan(kTurns * kTurn)) {
    const std::byte* next = bytes.data();
    Lanes<kTurns> lanes{next + kTurns * kVectorStep};
    __m512i a = _mm512_loadu_si512(next) ^ _mm512_maskz_set1_epi32(1, crc);
    __m512i b = _mm512_loadu_si512(next + 64), c = _mm512_loadu_si512(next + 128);
    __m512i d = _mm512_loadu_si512(next + 192);
    lanes.Turn();
    for (size_t turn = 1; turn < kTurns; ++turn) {
      next += kVectorStep;
      a = Fold<kVectorStep>(a, _mm512_loadu_si512(next));
      b = Fold<kVectorStep>(b, _mm512_loadu_si512(next + 64));
      c = Fold<kVectorStep>(c, _mm512_loadu_si512(next + 128));
      d = Fold<kVectorStep>(d, _mm512_loadu_si512(next + 192));
      lanes.Turn();
    }
    const __m512i folded = Fold<128>(Fold<64>(a, b), Fold<64>(c, d));
    crc = lanes.After(InOneChain(0, BytesOf(folded)));
  }
  if constexpr (kTurns >= 4) return InVectorsAndLanes<kMost / 4>(crc, bytes);
  return InLanes<kTurn>(crc, bytes);
}

#elif defined(__aarch64__)

__attribute__((target("+crc"))) uint32_t InOneChain(uint32_t crc, Bytes bytes) {
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) crc = __crc32cd(crc, WordAt(&bytes[0]));
  for (const std::byte byte : bytes) crc = __crc32cb(crc, uint8_t(byte));
  return crc;
}

#endif

}  // namespace

std::vector<CrcKernel> CrcKernels() {
  std::vector<CrcKernel> kernels{ByTable};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul")) {
    kernels.push_back(InLanes<>);
  }
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq")) {
    kernels.push_back(InVectorsAndLanes<>);
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_CRC32) kernels.push_back(InOneChain);
#endif
  return kernels;
}

uint32_t Crc32c(Bytes bytes, uint32_t earlier) {
  static const CrcKernel fastest = CrcKernels().back();
  return ~fastest(~earlier, bytes);
}

}  // namespace weft
