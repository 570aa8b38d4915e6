// A process's nodes, one after another. A job that outlives its processes gets a new one for each
// membership, so that no link, frame or launch count of the last is left. Any other job has one.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "job/node.h"

namespace weft {

// Any thread may call it.
class Epochs {
 public:
  explicit Epochs(std::shared_ptr<Node> only) : current_(std::move(only)) {}
  // Answers calls from now on, and has no node until the first `Begin`.
  Epochs(std::unique_ptr<Listener> listener, const Security& security);

  std::shared_ptr<Node> current() const;

  // Later launches go to `node`. The last one lasts until its own have ended.
  void Begin(std::shared_ptr<Node> node);

 private:
  void Answer(const Hello& hello, ConnectionPtr connection);

  mutable std::mutex mutex_;
  std::shared_ptr<Node> current_;
  // From peers that have reached an epoch before this process has.
  std::vector<std::pair<Hello, ConnectionPtr>> early_;
  std::unique_ptr<Listener> listener_;  // Last, since its thread uses all the rest.
};

}  // namespace weft
