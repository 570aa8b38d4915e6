// The progress engine: one device's end of all its links. It runs collectives, and moves their
// bytes on the calling thread. One thread uses it at a time.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "base/spinner.h"
#include "collectives/accounts.h"
#include "collectives/channel.h"
#include "collectives/engine_status.h"
#include "collectives/history.h"
#include "collectives/lines.h"
#include "collectives/monitor.h"
#include "collectives/operation.h"
#include "collectives/window.h"
#include "transport/fabric.h"

namespace weft {

class Engine {
 public:
  // `crowded` says that this machine has more devices than cores for them.
  Engine(Fabric& fabric, Monitor& monitor, int device, int lane, bool crowded,
         std::shared_ptr<History> history = std::make_shared<History>());

  int device() const { return device_; }

  // These bracket a launch. `tag` has what is the same in all of its frames.
  void BeginLaunch(const Clique& clique, const Tag& tag);
  void EndLaunch();

  // Runs a collective of the current launch. An input may be the same memory as its output only in
  // an all-reduce. Throws an Error that names the collective and the cause.
  void Run(const Operation& operation, std::span<const Bytes> inputs,
           std::span<const MutableBytes> outputs);
  // Waits for a collective that something else is doing, with Run's deadline and errors. `is_over`
  // waits for at most so long, and may throw.
  void Await(const Operation& operation, const std::function<bool(Duration)>& is_over);
  // The error that Run threw in the current launch.
  const std::optional<Error>& launch_error() const { return launch_error_; }

  // For algorithms. Transfers with the same peer and direction go in the order of posting. Nothing
  // moves before Complete, which works on all at once until all are done, and then forgets them.
  const Send* Post(const Send& send) { return sending_.Add(send); }
  const Receive* Post(const Receive& receive) { return receiving_.Add(receive); }
  void Complete();
  // For algorithms: memory that lasts until the next call.
  MutableBytes Scratch(size_t size);
  Window& window() { return window_; }
  // For algorithms: throws why another device of this process has left the collective.
  [[noreturn]] void GiveUp();

  // Tells the peers that this device will send no more.
  void CloseLinks();

  // For the benchmark that measures what they cost.
  void KeepAccounts(bool keeps) { keeps_accounts_ = keeps; }

  // Any thread may ask.
  EngineStatus Status() const;

 private:
  struct Peer {
    Peer(std::unique_ptr<Link> link, Account& own)
        : channel(std::move(link)), transport(channel.transport()), account(own) {}

    bool is_in_memory() const {
      return transport == Transport::kLocal || transport == Transport::kShm;
    }

    Channel channel;
    const Transport transport;
    Account& account;
  };

  template <typename Work>
  void Perform(const Operation& operation, std::span<const Bytes> inputs, Work work);
  template <typename T>
  bool Advance(Lines<T, Peer>& lines);
  bool Advance(Peer& peer, Send& send);
  bool Advance(Peer& peer, Receive& receive);
  // Through memory, a small collective puts it off until its first bytes are on their way, when the
  // device would only be waiting.
  void RecordStart();
  void Conclude(Record::State state);
  Peer* FindPeer(int device);
  void Sleep();

  Fabric& fabric_;
  Monitor& monitor_;
  Activity& activity_;
  const int device_;
  const int lane_;
  const std::shared_ptr<Waker> waker_;

  Spinner spinner_;
  unsigned transports_ = 0;
  Time now_;  // The latest reading of the clock.
  bool is_recorded_ = false;
  bool keeps_accounts_ = true;
  bool is_charged_ = false;  // The accounts have read the clock since bytes last moved.
  std::optional<Error> launch_error_;

  mutable SpinLock mutex_;  // Held to change what Status reads: these three.
  const std::shared_ptr<History> history_;
  Accounts accounts_;
  std::map<int, Peer> peers_;

  Lines<Send, Peer> sending_;
  Lines<Receive, Peer> receiving_;
  std::unique_ptr<std::byte[]> scratch_;
  size_t scratch_size_ = 0;
  Window window_;
};

}  // namespace weft
