// Moving arrays: from and to the host, between local devices, and to and from other processes.
#pragma once

#include "runtime/buffer.h"
#include "runtime/client.h"

namespace weft {

// `released`, if given, lets the array use `data` in place, and is set when it no longer does.
ContentsPtr CopyFromHost(Client& client, int device, const Shape& shape, const void* data,
                         const Dims& strides, std::shared_ptr<Event> released);

// `to` has the layout of `host_shape`. Never blocks.
std::shared_ptr<Event> CopyToHost(Client& client, const Buffer& buffer, Shape host_shape,
                                  std::byte* to);

ContentsPtr CopyToDevice(Client& client, const Buffer& buffer, int device);

// The two halves of a copy between processes. Both sides give the same `key`.
std::shared_ptr<Event> SendToDevice(Client& client, const Buffer& buffer, int target, int64_t key);
ContentsPtr ReceiveFromDevice(Client& client, int device, std::shared_ptr<const Shape> shape,
                              int source, int64_t key);

}  // namespace weft
