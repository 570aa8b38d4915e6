#pragma once

#include <span>
#include <vector>

#include "pjrt_c_api.h"
#include "runtime/driver.h"

namespace weft::pjrt {

// Attributes as the C API shows them.
class NamedValues {
 public:
  explicit NamedValues(Attributes attributes);
  NamedValues(const NamedValues&) = delete;

  const PJRT_NamedValue* data() const { return values_.data(); }
  size_t size() const { return values_.size(); }

 private:
  Attributes attributes_;
  std::vector<PJRT_NamedValue> values_;
};

Attributes ToAttributes(std::span<const PJRT_NamedValue> values);

}  // namespace weft::pjrt
