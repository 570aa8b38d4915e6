// The end of a block, over weft's own links. recovery/blocks.py says what the votes mean.
#pragma once

#include <memory>

#include "job/epochs.h"

namespace weft {

class Vote {
 public:
  // `clique` has one device of each member, and `device` is this process's.
  Vote(std::shared_ptr<Epochs> epochs, Clique clique, int device);

  // Returns, once all have called it, whether any gave true. It is a launch like any other, so a
  // process that is in a collective instead is found out. Throws if it fails.
  bool Any(bool flag);

 private:
  const std::shared_ptr<Epochs> epochs_;
  const std::shared_ptr<const Clique> clique_;
  const int device_;
  const Operation operation_;
};

}  // namespace weft
