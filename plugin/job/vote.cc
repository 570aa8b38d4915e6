#include "job/vote.h"

#include "job/device_launch.h"

namespace weft {

Vote::Vote(std::shared_ptr<Epochs> epochs, Clique clique, int device)
    : epochs_(std::move(epochs)),
      clique_(std::make_shared<Clique>(std::move(clique))),
      device_(device),
      operation_{.kind = OpKind::kAllReduce,
                 .reducer = Reducer::kOr,
                 .dtype = DType::kU8,
                 .label = "the end of a live_devices block",
                 .group = std::make_shared<Group>(clique_->devices, device,
                                                  epochs_->current()->fabric())} {}

bool Vote::Any(bool flag) {
  uint8_t byte = flag;
  const MutableBytes output = MutableBytesOf(byte);
  const Bytes input = output;
  DeviceLaunch launch(epochs_->current(), clique_, 0, device_);
  try {
    launch.engine().Run(operation_, {&input, 1}, {&output, 1});
  } catch (...) {
    launch.End(CurrentError());
    throw;
  }
  launch.End(std::nullopt);
  return byte != 0;
}

}  // namespace weft
