#include "collectives/reduce.h"

#include <cmath>
#include <complex>
#include <limits>

#include "tests/reference.h"

namespace weft::test {
namespace {

// Long enough for the vector loop and its remainder.
constexpr size_t kLanes = 131;

// Applies the kernel at odd addresses, both ways round and in place, and compares the bits.
template <typename T>
bool Gives(Reducer reducer, DType dtype, T a, T b, T expected) {
  const Kernel kernel = FindKernel(reducer, dtype);
  const auto repeat = [](T value, size_t offset) {
    Buffer bytes(offset + kLanes * sizeof(T));
    for (size_t i = 0; i < kLanes; ++i) {
      std::memcpy(bytes.data() + offset + i * sizeof(T), &value, sizeof(T));
    }
    return bytes;
  };
  Buffer x = repeat(a, 1), y = repeat(b, 3), out = repeat(T{}, 1);
  kernel.apply(&out[1], &y[3], &x[1], kLanes);
  kernel.apply(&x[1], &x[1], &y[3], kLanes);
  return kernel.element_size == sizeof(T) && Same(out, repeat(expected, 1)) && Same(x, out);
}

template <typename T>
void CheckInteger(DType dtype) {
  constexpr T kMax = std::numeric_limits<T>::max(), kMin = std::numeric_limits<T>::min();
  CHECK(Gives<T>(Reducer::kSum, dtype, kMax, 1, kMin));
  CHECK(Gives<T>(Reducer::kProduct, dtype, kMax, kMax, 1));
  CHECK(Gives<T>(Reducer::kProduct, dtype, 6, 7, 42));
  CHECK(Gives<T>(Reducer::kMin, dtype, kMin, kMax, kMin));
  CHECK(Gives<T>(Reducer::kMax, dtype, kMin, kMax, kMax));
  CHECK(Gives<T>(Reducer::kAnd, dtype, 12, 10, 8));
  CHECK(Gives<T>(Reducer::kOr, dtype, 12, 10, 14));
  CHECK(Gives<T>(Reducer::kXor, dtype, 12, 10, 6));
}

template <typename T>
void CheckFloat(DType real, DType complex) {
  constexpr T kNan = std::numeric_limits<T>::quiet_NaN();
  constexpr T kInf = std::numeric_limits<T>::infinity();
  CHECK(Gives<T>(Reducer::kSum, real, 1.5, -4, -2.5));
  CHECK(Gives<T>(Reducer::kProduct, real, 1.5, -4, -6));
  CHECK(Gives<T>(Reducer::kMin, real, 1.5, -4, -4));
  CHECK(Gives<T>(Reducer::kMax, real, 1.5, -kInf, 1.5));
  CHECK(Gives<T>(Reducer::kMin, real, 0.0, -0.0, -0.0));
  CHECK(Gives<T>(Reducer::kMax, real, 0.0, -0.0, 0.0));
  CHECK(Gives<T>(Reducer::kSum, real, -0.0, -0.0, -0.0));
  CHECK(Gives<T>(Reducer::kSum, real, kInf, -kInf, kNan));
  for (const Reducer reducer : {Reducer::kSum, Reducer::kProduct, Reducer::kMin, Reducer::kMax}) {
    CHECK(Gives<T>(reducer, real, -kNan, 1, kNan));
    CHECK(Gives<T>(reducer, real, -kNan, std::numeric_limits<T>::signaling_NaN(), kNan));
  }
  using C = std::complex<T>;
  CHECK(Gives<C>(Reducer::kSum, complex, {1, 2}, {3, -4}, {4, -2}));
  CHECK(Gives<C>(Reducer::kProduct, complex, {1, 2}, {3, -4}, {11, 2}));
  CHECK(Gives<C>(Reducer::kSum, complex, {-kNan, 2}, {3, 4}, {kNan, 6}));
}

TEST_CASE("integer kernels wrap round and respect the sign") {
  CheckInteger<int8_t>(DType::kS8);
  CheckInteger<int16_t>(DType::kS16);
  CheckInteger<int32_t>(DType::kS32);
  CheckInteger<int64_t>(DType::kS64);
  CheckInteger<uint8_t>(DType::kU8);
  CheckInteger<uint16_t>(DType::kU16);
  CheckInteger<uint32_t>(DType::kU32);
  CheckInteger<uint64_t>(DType::kU64);
}

TEST_CASE("floating-point kernels give one NaN and order the zeros") {
  CheckFloat<float>(DType::kF32, DType::kC64);
  CheckFloat<double>(DType::kF64, DType::kC128);
}

TEST_CASE("a complex product doesn't depend on the order of its operands") {
  for (const DType dtype : {DType::kC64, DType::kC128}) {
    const Kernel kernel = FindKernel(Reducer::kProduct, dtype);
    const Bytes a = Noise(1, 1 << 16), b = Noise(2, 1 << 16);
    Buffer ab(a.size()), ba(a.size());
    kernel.apply(ab.data(), a.data(), b.data(), a.size() / kernel.element_size);
    kernel.apply(ba.data(), b.data(), a.data(), a.size() / kernel.element_size);
    CHECK(Same(ab, ba));
  }
}

TEST_CASE("there is no kernel for a pair that has no meaning") {
  CHECK((FindKernel(Reducer::kXor, DType::kF32).apply == nullptr));
  CHECK((FindKernel(Reducer::kMax, DType::kC64).apply == nullptr));
  CHECK((FindKernel(Reducer::kSum, DType::kBytes).apply == nullptr));
  CHECK((FindKernel(Reducer::kNone, DType::kS32).apply == nullptr));
}

}  // namespace
}  // namespace weft::test
