#include "runtime/shape.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace weft {
namespace {

// Types that PJRT added after the header that weft builds with.
constexpr int kS1 = PJRT_Buffer_Type_F4E2M1FN + 1;
constexpr int kU1 = kS1 + 1;
constexpr int kF6E2M3FN = kU1 + 1;
constexpr int kF6E3M2FN = kF6E2M3FN + 1;

}  // namespace

Shape::Shape(int element_type, Dims dimensions, Dims order)
    : type(element_type), dims(std::move(dimensions)), minor_to_major(dims.size()) {
  if (type <= PJRT_Buffer_Type_INVALID || type > kF6E3M2FN) {
    throw Error(Code::kUnimplemented, "weft: PJRT element type ", type, " is not supported");
  }
  int64_t size = 16;
  for (const int64_t dim : dims) {
    if (dim < 0 || __builtin_mul_overflow(size, dim, &size)) {
      throw Error(Code::kInvalidArgument, "weft: an array cannot have a dimension of ", dim);
    }
  }
  std::iota(minor_to_major.rbegin(), minor_to_major.rend(), 0);
  if (order.empty()) return;
  if (!std::ranges::is_permutation(order, minor_to_major)) {
    throw Error(Code::kInvalidArgument, "weft: a layout must name each dimension once");
  }
  minor_to_major = std::move(order);
}

size_t Shape::count() const {
  if (type == PJRT_Buffer_Type_TOKEN) return 0;
  return std::accumulate(dims.begin(), dims.end(), size_t{1}, std::multiplies<>());
}

int Shape::bits() const {
  switch (type) {
      // clang-format off
    case kS1: case kU1: return 1;
    case PJRT_Buffer_Type_S2: case PJRT_Buffer_Type_U2: return 2;
    case PJRT_Buffer_Type_S4: case PJRT_Buffer_Type_U4: case PJRT_Buffer_Type_F4E2M1FN: return 4;
    case kF6E2M3FN: case kF6E3M2FN: return 6;
    case PJRT_Buffer_Type_S16: case PJRT_Buffer_Type_U16:
    case PJRT_Buffer_Type_F16: case PJRT_Buffer_Type_BF16: return 16;
    case PJRT_Buffer_Type_S32: case PJRT_Buffer_Type_U32: case PJRT_Buffer_Type_F32: return 32;
    case PJRT_Buffer_Type_S64: case PJRT_Buffer_Type_U64:
    case PJRT_Buffer_Type_F64: case PJRT_Buffer_Type_C64: return 64;
    case PJRT_Buffer_Type_C128: return 128;
    default: return 8;
      // clang-format on
  }
}

bool Shape::row_major() const { return std::ranges::is_sorted(minor_to_major, std::greater<>()); }

Dims Shape::HostStrides() const {
  Dims strides(dims.size());
  int64_t stride = host_element_size();
  for (const int64_t axis : minor_to_major) {
    strides[axis] = stride;
    stride *= dims[axis];
  }
  return strides;
}

std::string Shape::LayoutText() const {
  std::string text = "{";
  for (const int64_t axis : minor_to_major) {
    if (text.size() > 1) text += ',';
    text += std::to_string(axis);
  }
  if (packed()) text += Cat(":E(", bits(), ")");
  return text + "}";
}

void Relayout(const Shape& from_shape, const std::byte* from, const Shape& to_shape,
              std::byte* to) {
  if (to_shape.count() == 0) return;
  if (from_shape.minor_to_major == to_shape.minor_to_major) {
    std::memcpy(to, from, to_shape.host_size());
    return;
  }
  const size_t element = to_shape.host_element_size();
  const Dims strides = from_shape.HostStrides();
  Dims index(strides.size());
  for (const std::byte* end = to + to_shape.host_size(); to != end; to += element) {
    std::memcpy(to, from, element);
    for (const int64_t axis : to_shape.minor_to_major) {
      from += strides[axis];
      if (++index[axis] < to_shape.dims[axis]) break;
      from -= strides[axis] * std::exchange(index[axis], 0);
    }
  }
}

}  // namespace weft
