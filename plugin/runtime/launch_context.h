#pragma once

#include <optional>

#include "job/device_launch.h"
#include "runtime/background.h"
#include "runtime/program.h"

namespace weft {

// What the collectives of one launch on one device need, whether a plan runs them or the program
// itself does. A program gets this object's address as an argument, so its code is the same on
// every device.
class LaunchContext {
 public:
  // As the index of a program's call: one that does nothing, the one that reports success, and
  // one that only copies this object's address.
  static constexpr int kNothing = -1;
  static constexpr int kSuccess = -2;
  static constexpr int kTicket = -3;

  LaunchContext(std::shared_ptr<const Program> program, int device)
      : program_(std::move(program)),
        device_(device),
        operations_(program_->loaded.at(device).collectives),
        reported_(program_->reports_success ? std::make_shared<Event>() : nullptr) {}

  // Gives the launch its number, and its place among the device's.
  void Start(std::shared_ptr<Node> node) {
    launch_.emplace(std::move(node), program_->clique, program_->structure, device_);
  }
  bool started() const { return launch_.has_value(); }
  void AwaitTurn() { launch_->engine(); }

  // Runs the program's collective with that index. If it throws, the launch has ended.
  void Run(int index, std::span<const Bytes> inputs, std::span<const MutableBytes> outputs);
  // For a vendor's library: an operation that goes with one of the program's, and a wait for one.
  void Run(const Operation& operation, std::span<const Bytes> inputs,
           std::span<const MutableBytes> outputs);
  void Await(int index, const std::function<bool(Duration)>& is_over);
  const Operation& operation(int index) const { return operations_.at(index); }
  // Nothing else may use the links while it has a job.
  Background& background() { return background_; }
  // Waits for all of the program's devices.
  void Barrier() { Run(operations_.size() - 1, {}, {}); }

  // Set by the calls of a program that reports its success. Null for any other.
  const EventPtr& reported() const { return reported_; }

  // Returns the launch's outcome: a collective's own error, rather than a driver's account of it.
  std::optional<Error> End(const std::optional<Error>& error);

 private:
  template <typename Work>
  void WithEngine(Work work);

  const std::shared_ptr<const Program> program_;
  const int device_;
  const std::vector<Operation>& operations_;
  const EventPtr reported_;
  std::optional<DeviceLaunch> launch_;
  std::optional<Error> error_;
  Background background_;
};

}  // namespace weft
