#pragma once

#include <memory>
#include <mutex>

#include "runtime/driver.h"
#include "runtime/event.h"

namespace weft {

// An array that is, or will be, on a device. Whoever reads it holds it, which is how a launch
// knows whether it may overwrite a donated one.
struct Contents {
  std::shared_ptr<Event> ready = std::make_shared<Event>();
  ArrayPtr array;  // Set before `ready`, unless that fails.
  // Its size, from when it comes from the host until its first launch.
  std::atomic<size_t> weight{0};
};
using ContentsPtr = std::shared_ptr<Contents>;

// A user's handle on an array. Any thread may use it.
class Buffer {
 public:
  Buffer(std::shared_ptr<const Shape> shape, int device, MemoryKind memory, ContentsPtr contents)
      : shape_(std::move(shape)),
        device_(device),
        memory_(memory),
        contents_(std::move(contents)) {}

  const Shape& shape() const { return *shape_; }
  const std::shared_ptr<const Shape>& shared_shape() const { return shape_; }
  int device() const { return device_; }
  MemoryKind memory() const { return memory_; }

  // Throws if the buffer was deleted or donated.
  ContentsPtr contents() const {
    std::lock_guard lock(mutex_);
    if (!contents_) throw Error(Code::kInvalidArgument, "Buffer has been deleted or donated.");
    return contents_;
  }

  bool deleted() const {
    std::lock_guard lock(mutex_);
    return !contents_;
  }

  void Delete() {
    std::lock_guard lock(mutex_);
    contents_.reset();
  }

  // Deletes the buffer, unless something outside JAX is looking at its memory.
  void Donate() {
    std::lock_guard lock(mutex_);
    if (views_ == 0) contents_.reset();
  }

  // While there is a view, the memory stays as it is, even if the buffer is deleted.
  void AddView() {
    ContentsPtr viewed = contents();
    std::lock_guard lock(mutex_);
    viewed_ = std::move(viewed);
    ++views_;
  }

  void RemoveView() {
    std::lock_guard lock(mutex_);
    if (views_ == 0)
      throw Error(Code::kInvalidArgument, "weft: the buffer has no external reference");
    if (--views_ == 0) viewed_.reset();
  }

  // The contents that the views see.
  ContentsPtr viewed() const {
    std::unique_lock lock(mutex_);
    if (viewed_) return viewed_;
    lock.unlock();
    return contents();
  }

 private:
  const std::shared_ptr<const Shape> shape_;
  const int device_;
  const MemoryKind memory_;
  mutable std::mutex mutex_;
  ContentsPtr contents_;
  ContentsPtr viewed_;
  int views_ = 0;
};

}  // namespace weft
