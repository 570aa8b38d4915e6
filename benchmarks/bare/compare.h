// Times several ways of doing one collective on two processes, in turn, and checks their results.
#pragma once

#include <functional>

#include "base/types.h"
#include "collectives/frame.h"

namespace weft::bare {

struct Side {
  const char* name;
  std::function<void(Bytes in, MutableBytes out)> step;
  bool is_checked = true;  // Otherwise it only moves as many bytes.
};

struct Case {
  OpKind kind;
  size_t size;  // The larger of the operand and the result, which are f32.
};

// Prints a JSON object with each side's seconds for a step, in each round. A round lasts about
// 10 ms on the first side.
void Compare(int rank, std::span<const Side> sides, Case what, int rounds);

}  // namespace weft::bare
