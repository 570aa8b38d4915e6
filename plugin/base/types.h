// Names for bytes and time that every layer uses.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace weft {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

template <typename T>
Bytes BytesOf(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

template <typename T>
MutableBytes MutableBytesOf(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

inline void Copy(Bytes from, MutableBytes to) {
  if (!from.empty() && from.data() != to.data()) std::memcpy(to.data(), from.data(), from.size());
}

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;
using namespace std::chrono_literals;

inline int64_t WholeSeconds(Duration duration) {
  return std::chrono::round<std::chrono::seconds>(duration).count();
}

}  // namespace weft
