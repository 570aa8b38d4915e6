#pragma once

#include "runtime/client.h"

namespace weft {

// What a slot of a plan holds: an array on the device, on the host, or both. One thread calls it.
class Value {
 public:
  // Row-major memory of the host, which a copy or a collective may be yet to fill.
  struct Rows {
    HostMemory memory;
    EventPtr filled = Event::Succeeded();
  };

  Value(ShapePtr shape, Rows rows) : shape_(std::move(shape)), host_(std::move(rows)) {}
  explicit Value(ArrayPtr array) : shape_(array->shape), device_(std::move(array)) {}

  const ShapePtr& shape() const { return shape_; }

  // Waits for what is filling it on the host, if anything is.
  void Await() const { host_.filled->Await(); }
  // Starts the copy to the device, if it isn't there.
  const ArrayPtr& ToDevice(Device& device, int id);
  // Starts the copy to the host, if it isn't there and can't be read in place.
  void Fetch(Device& device);
  // The same, but it waits for an array that can be read in place.
  Rows ToHost(Device& device);
  // Waits for it to be on the host.
  HostMemory OnHost(Device& device);

 private:
  // The host's copy is kept beside the device's only if it is a number that steps may read again.
  bool is_small() const { return shape_->host_size() <= sizeof(int64_t); }

  const ShapePtr shape_;
  ArrayPtr device_;
  Rows host_;
};
using ValuePtr = std::shared_ptr<Value>;

}  // namespace weft
