#include "runtime/value.h"

namespace weft {

const ArrayPtr& Value::ToDevice(Device& device, int id) {
  if (device_) return device_;
  Await();
  device_ = device.Put(id, shape_, {host_.memory.get(), shape_->HostStrides(), host_.memory});
  if (!is_small()) host_ = {};
  return device_;
}

void Value::Fetch(Device& device) {
  if (host_.memory || device.CanView(*device_)) return;
  const HostMemory memory = AllocateHost(shape_->host_size());
  host_ = {memory, device.Get(device_, memory)};
}

Value::Rows Value::ToHost(Device& device) {
  Fetch(device);
  if (!host_.memory) return {device.View(device_)};
  return device_ && !is_small() ? std::exchange(host_, {}) : host_;
}

HostMemory Value::OnHost(Device& device) {
  Rows rows = ToHost(device);
  rows.filled->Await();
  return std::move(rows.memory);
}

}  // namespace weft
