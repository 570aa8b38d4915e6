#include "collectives/engine.h"

#include "collectives/algorithms.h"
#include "collectives/label.h"

namespace weft {
namespace {

constexpr Duration kSpin = 4us;
constexpr Duration kYield = 200us;
constexpr int kSleepMs = 100;
constexpr Duration kLookAround = 20ms;
// A collective of up to this size has nothing left to do that is worth reading the clock for.
constexpr uint64_t kOverAtOnce = 4 << 10;

// Whether a transfer waits for its peer, rather than for another transfer.
bool WaitsForPeer(const Send& send) { return send.size == send.done || send.Allowed() > 0; }
bool WaitsForPeer(const Receive& receive) {
  return receive.size == receive.done || receive.Allowed() >= receive.kernel.element_size;
}

}  // namespace

Engine::Engine(Fabric& fabric, Monitor& monitor, int device, int lane, bool crowded,
               std::shared_ptr<History> history)
    : fabric_(fabric),
      monitor_(monitor),
      activity_(monitor.activity),
      device_(device),
      lane_(lane),
      waker_(fabric.WakerOf(device, lane)),
      spinner_(crowded ? Duration() : kSpin, kYield),
      history_(std::move(history)),
      accounts_(device) {}

void Engine::BeginLaunch(const Clique& clique, const Tag& tag) {
  activity_.clique = &clique;
  activity_.tag = tag;
  activity_.started[clique.id] = tag.launch.number;
}

void Engine::EndLaunch() {
  activity_.clique = nullptr;
  launch_error_.reset();
}

template <typename Work>
void Engine::Perform(const Operation& operation, std::span<const Bytes> inputs, Work work) {
  if (launch_error_) throw *launch_error_;
  if (activity_.clique == nullptr) {
    throw Error(Code::kFailedPrecondition,
                "weft: ", About(operation.label, "ran outside a launch."));
  }
  Tag& tag = activity_.tag;
  tag = {.launch = tag.launch,
         .program = tag.program,
         .index = operation.index,
         .kind = operation.kind,
         .reducer = operation.reducer,
         .dtype = operation.dtype,
         .failures = tag.failures};
  for (const Bytes input : inputs) tag.bytes += input.size();
  activity_.label = &operation.label;
  transports_ = 0;
  is_charged_ = false;
  is_recorded_ = false;
  // The launches that were queued behind a failure must not push it out of the history.
  bool is_news = !history_->ends_in_failure();
  try {
    monitor_.CheckNews();
    is_news = true;
    if (tag.bytes > kOverAtOnce) RecordStart();
    work();
    Conclude(Record::State::kDone);
  } catch (...) {
    for (const auto& line : sending_) {
      if (line.peer != nullptr) line.peer->channel.AbandonSend(*line.next);
    }
    sending_.Clear();
    receiving_.Clear();
    const Error cause = CurrentError();
    launch_error_.emplace(cause.code(),
                          "weft: ", About(operation.label, Cat("failed: ", cause.what())));
    is_charged_ = false;
    if (is_news) Conclude(Record::State::kFailed);
    monitor_.Progress();
    monitor_.Report(*launch_error_);
    throw *launch_error_;
  }
}

void Engine::RecordStart() {
  if (std::exchange(is_recorded_, true)) return;
  accounts_.Begin(now_ = Clock::now());
  std::lock_guard lock(mutex_);
  history_->Begin(device_, activity_.tag, *activity_.label, now_);
}

void Engine::Conclude(Record::State state) {
  RecordStart();
  const bool knows_time = is_charged_ && activity_.tag.bytes <= kOverAtOnce;
  const Time now = knows_time ? accounts_.charged_until() : Clock::now();
  std::lock_guard lock(mutex_);
  history_->End(state, transports_, accounts_.waited(), now);
  // With no link used there was nobody to be late for, as in a wait for a driver's library.
  if (state != Record::State::kDone) {
    accounts_.Abandon();
  } else if (keeps_accounts_ && transports_ != 0) {
    accounts_.End(now);
  }
}

void Engine::Run(const Operation& operation, std::span<const Bytes> inputs,
                 std::span<const MutableBytes> outputs) {
  Perform(operation, inputs, [&] { RunAlgorithm(*this, operation, inputs, outputs); });
}

void Engine::Await(const Operation& operation, const std::function<bool(Duration)>& is_over) {
  Perform(operation, {}, [&] {
    RecordStart();
    std::vector<int> peers = operation.group->ordered.devices;
    if (peers.size() > 1) std::erase(peers, device_);
    while (!is_over(kLookAround)) {
      monitor_.CheckNews();
      monitor_.Waiting(peers);
    }
    monitor_.Progress();
  });
}

void Engine::Complete() {
  spinner_.Reset();
  while (!sending_.empty() || !receiving_.empty()) {
    const bool sent = Advance(sending_);
    RecordStart();
    if (Advance(receiving_) || sent) {
      spinner_.Reset();
      monitor_.Progress();
    } else if (spinner_.Pause()) {
      now_ = spinner_.now();
    } else {
      Sleep();
      now_ = Clock::now();
    }
  }
  sending_.Clear();
  receiving_.Clear();
}

template <typename T>
bool Engine::Advance(Lines<T, Peer>& lines) {
  bool moved = false;
  for (auto line = lines.begin(); line != lines.end(); line = lines.After(line)) {
    const int peer = line->next->peer;
    try {
      if (line->peer == nullptr && (line->peer = FindPeer(peer)) == nullptr) continue;
      moved |= Advance(*line->peer, *line->next);
    } catch (const LinkError& error) {
      monitor_.Lost(peer, error);
    }
  }
  return moved;
}

bool Engine::Advance(Peer& peer, Send& send) {
  if (!peer.is_in_memory() || peer.account.was_full()) RecordStart();
  const Stamp stamp = is_recorded_ ? accounts_.stamp() : accounts_.first_stamp();
  if (!peer.channel.Push(activity_.tag, *activity_.label, send, stamp)) {
    if (keeps_accounts_ && WaitsForPeer(send)) peer.account.NoteFull();
    return false;
  }
  is_charged_ = false;
  if (peer.account.was_full()) {
    const bool is_receiving =
        std::ranges::any_of(receiving_, [](const auto& line) { return WaitsForPeer(*line.next); });
    accounts_.Unblocked(peer.account, send.peer,
                        is_receiving ? std::nullopt : std::optional(now_ = Clock::now()));
  }
  return true;
}

bool Engine::Advance(Peer& peer, Receive& receive) {
  Channel& channel = peer.channel;
  const FrameHeader* header = channel.Incoming();
  if (header == nullptr) {
    peer.account.NoteEmpty();
    return false;
  }
  if (header->tag == activity_.tag) {
    const size_t before = receive.done;
    const bool is_new = channel.IsNewFrame(), moved = channel.Pull(receive);
    if (keeps_accounts_ && (is_new || moved)) {
      if (!peer.is_in_memory() || activity_.tag.bytes > kOverAtOnce) now_ = Clock::now();
      accounts_.Received(peer.account, is_new ? &header->stamp : nullptr, receive.done - before,
                         now_);
      is_charged_ = true;
    }
    return moved;
  }
  if (monitor_.IsStale(header->tag.launch)) return channel.Discard();
  monitor_.Disagree(receive.peer, header->tag, channel.incoming_label());
  return false;
}

Engine::Peer* Engine::FindPeer(int device) {
  auto found = peers_.find(device);
  if (found == peers_.end()) {
    RecordStart();
    // Only a fatal error may cut a call short: the peer keeps the link that it has answered.
    std::unique_ptr<Link> link = fabric_.Open({device_, device, lane_}, [&] {
      monitor_.CheckFatal(device);
      monitor_.Waiting({device});
    });
    now_ = Clock::now();
    if (link == nullptr) return nullptr;
    std::lock_guard lock(mutex_);
    found = peers_.try_emplace(device, std::move(link), accounts_.Of(device)).first;
  }
  transports_ |= 1u << static_cast<int>(found->second.transport);
  return &found->second;
}

void Engine::Sleep() {
  monitor_.CheckNews();
  std::vector<pollfd> fds{{waker_->fd(), POLLIN, 0}};
  std::vector<int> peers;
  std::vector<std::pair<int, Link*>> links;
  bool sleep = true;
  int peer = -1;
  const auto watch = [&](auto& lines, bool to_send) {
    for (const auto& line : lines) {
      Link* const link = line.peer == nullptr ? nullptr : &line.peer->channel.link();
      if (link != nullptr && !WaitsForPeer(*line.next) && (!to_send || link->flushed())) continue;
      peers.push_back(peer = line.next->peer);
      if (link == nullptr) continue;
      links.emplace_back(peer, link);
      sleep &= link->BeginWait(to_send, fds);
    }
  };
  try {
    watch(receiving_, false);
    watch(sending_, true);
    const bool quiet = sleep && poll(fds.data(), fds.size(), kSleepMs) == 0;
    if (fds[0].revents != 0) waker_->Clear();
    for (const auto& [owner, link] : links) {
      peer = owner;
      link->EndWait();
      if (quiet) link->CheckHealth();
    }
  } catch (const LinkError& error) {
    monitor_.Lost(peer, error);
  }
  monitor_.Waiting(peers);
}

MutableBytes Engine::Scratch(size_t size) {
  if (scratch_size_ < size) {
    scratch_ = std::make_unique_for_overwrite<std::byte[]>(size);
    scratch_size_ = size;
  }
  return {scratch_.get(), size};
}

void Engine::GiveUp() {
  monitor_.CheckNews();
  throw Error(Code::kAborted, "it failed on another device of this process");
}

void Engine::CloseLinks() {
  for (auto& [device, peer] : peers_) {
    if (peer.transport != Transport::kLocal) peer.channel.link().CloseSend();
  }
}

EngineStatus Engine::Status() const {
  EngineStatus status;
  std::lock_guard lock(mutex_);
  for (const auto& [device, peer] : peers_) {
    const Channel& channel = peer.channel;
    status.links.push_back(
        {device, Name(peer.transport), channel.bytes_sent(), channel.bytes_received()});
  }
  const Time now = Clock::now();
  history_->Report(status, now);
  accounts_.Report(status, now);
  return status;
}

}  // namespace weft
