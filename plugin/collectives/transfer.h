// The steps that algorithms are made of: one message to or from one peer.
#pragma once

#include <algorithm>

#include "base/types.h"
#include "collectives/reduce.h"

namespace weft {

struct Transfer {
  int peer = -1;
  size_t size = 0;
  // This one never gets more bytes done than `after` has. That is how a message is passed on while
  // it is still arriving, and how a buffer is overwritten while it is still being sent.
  const Transfer* after = nullptr;

  Transfer* next = nullptr;  // With the same peer and direction.
  size_t done = 0;
  bool complete = false;  // An empty message is still a frame, so `done == size` isn't enough.

  // How many more bytes may be done now.
  size_t Allowed() const {
    return (after == nullptr || after->complete ? size : std::min(size, after->done)) - done;
  }
};

struct Send : Transfer {
  Send(int to, Bytes bytes, const Transfer* follows = nullptr)
      : Transfer{to, bytes.size(), follows}, data(bytes.data()) {}

  const std::byte* data;
  // Whether the peer may read it in place, and so hold it up until that peer receives.
  bool lends = true;
};

struct Receive : Transfer {
  Receive(int from, MutableBytes into, const Transfer* follows = nullptr)
      : Transfer{from, into.size(), follows}, data(into.data()) {}

  // into = operand op (what arrives). `operand` may be `into`.
  Receive(int from, MutableBytes into, Bytes with, Kernel op, const Transfer* follows = nullptr)
      : Transfer{from, into.size(), follows}, data(into.data()), operand(with.data()), kernel(op) {}

  std::byte* data;
  const std::byte* operand = nullptr;
  Kernel kernel;
};

}  // namespace weft
