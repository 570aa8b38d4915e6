// The devices of a job, and what this process needs to do its work on them.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "base/fork.h"
#include "base/queue.h"
#include "job/epochs.h"
#include "runtime/backlog.h"
#include "runtime/program.h"

namespace weft {

struct DeviceInfo {
  std::string kind;
  Attributes attributes;
};

// Work that can't go straight to the driver waits its turn on one of these, each a Queue.
struct Stream {
  enum class Kind {
    kCollectives,  // A device's launches that have collectives.
    kCaller,       // Its other launches and copies, apart for each thread that asks for them.
    kTransfer,     // Copies to or from one device of another process.
    kHost,         // Copies of finished arrays to the host.
  };

  static Stream OfCaller(int device) {
    return {Kind::kCaller, device, 0, std::this_thread::get_id()};
  }

  Kind kind;
  int device = 0;
  int lane = 0;
  std::thread::id caller{};
  auto operator<=>(const Stream&) const = default;
};

class Client {
 public:
  // `devices` has every device of the job, by id.
  Client(std::shared_ptr<Epochs> epochs, std::shared_ptr<Device> device,
         std::unique_ptr<Compiler> compiler, std::unique_ptr<Host> host,
         std::vector<DeviceInfo> devices, std::string version);
  ~Client() { Stop(); }

  std::shared_ptr<Node> node() const { return epochs_->current(); }
  // For the numbers of devices and processes, which no later membership changes.
  const Topology& topology() const { return topology_; }
  Device& device() const { return forked() ? *forked_device_ : *device_; }
  Compiler& compiler() const { return *compiler_; }
  Host& host() const { return *host_; }
  Backlog& backlog() { return backlog_; }
  const std::vector<DeviceInfo>& devices() const { return devices_; }
  const std::string& version() const { return version_; }
  bool forked() const { return fork_.forked(); }

  bool has_threads() const { return !forked() && !stopped_; }
  // Throws unless work that involves peers or threads can be done. `what` is that work.
  void RequireThreads(const std::string& what) const;
  // In a forked child, or after Stop, `task` runs at once.
  void Submit(const Stream& stream, std::function<void()> task);

  ContentsPtr MakeContents(int device, const Shape& shape, EventPtr issued, EventPtr ready,
                           ArrayPtr array = nullptr) const;
  // A buffer's contents. In a forked child, those that were unfinished at the fork have failed.
  ContentsPtr Read(const Buffer& buffer) const;
  Statistics MemoryStats(int device) const;

  // Held while a launch with collectives gets its place on its devices, so that all see one order.
  std::mutex& launch_order() { return launch_order_; }
  // When the device's latest such launch has gone to the driver. Needs that lock.
  EventPtr& handed_over(int device) { return handed_over_[device]; }

  // Returns whether all work finished within `limit`.
  bool Drain(Duration limit);
  // The same for work that involves other devices: launches with collectives, and transfers.
  bool Settle(Duration limit);
  // Ends the threads. Call it after Drain, and before the interpreter is finalized.
  void Stop();

 private:
  std::vector<Queue*> Queues(std::optional<Stream::Kind> kind = {});

  const std::shared_ptr<Epochs> epochs_;
  const Topology topology_;
  const std::shared_ptr<Device> device_;
  const std::unique_ptr<Device> forked_device_;
  const std::unique_ptr<Compiler> compiler_;
  const std::unique_ptr<Host> host_;
  const std::vector<DeviceInfo> devices_;
  const std::string version_;
  const ForkCheck fork_;
  std::vector<std::shared_ptr<Usage>> usages_;  // By device, for those of this process.
  Backlog backlog_;
  std::mutex launch_order_;
  std::vector<EventPtr> handed_over_;
  std::mutex mutex_;
  std::map<Stream, Queue> queues_;
  std::atomic<bool> stopped_{false};
};

}  // namespace weft
