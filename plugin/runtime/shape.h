#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/types.h"
#include "pjrt_c_api.h"

namespace weft {

using Dims = std::vector<int64_t>;

// An array's element type, dimensions and layout.
struct Shape {
  // An empty `order` is row-major. Throws if the type or a dimension is invalid.
  Shape(int type, Dims dims, Dims order = {});

  int type;  // A PJRT_Buffer_Type, perhaps one newer than the header.
  Dims dims;
  Dims minor_to_major;

  size_t count() const;
  int bits() const;
  // On a device, elements smaller than a byte share one. On the host, each has its own.
  bool packed() const { return bits() < 8; }
  size_t host_element_size() const { return (bits() + 7) / 8; }
  size_t host_size() const { return count() * host_element_size(); }
  size_t device_size() const { return (count() * bits() + 7) / 8; }
  bool row_major() const;
  // Byte strides of a host array in this layout.
  Dims HostStrides() const;
  // The layout as XLA prints it: "{1,0}".
  std::string LayoutText() const;
};

// Copies between two host arrays that differ only in layout.
void Relayout(const Shape& from_shape, const std::byte* from, const Shape& to_shape, std::byte* to);

}  // namespace weft
