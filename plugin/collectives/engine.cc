#include "collectives/engine.h"

#include "collectives/algorithms.h"

namespace weft {
namespace {

constexpr Duration kSpin = 4us;
constexpr Duration kYield = 200us;
constexpr int kSleepMs = 100;
constexpr Duration kLookAround = 20ms;

// Whether a transfer waits for its peer, rather than for another transfer.
bool WaitsForPeer(const Send& send) { return send.size == send.done || send.Allowed() > 0; }
bool WaitsForPeer(const Receive& receive) {
  return receive.size == receive.done || receive.Allowed() >= receive.kernel.element_size;
}

}  // namespace

Engine::Engine(Fabric& fabric, Monitor& monitor, int device, int lane, bool crowded)
    : fabric_(fabric),
      monitor_(monitor),
      activity_(monitor.activity),
      device_(device),
      lane_(lane),
      waker_(fabric.WakerOf(device, lane)),
      spinner_(crowded ? Duration() : kSpin, kYield) {}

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
    throw Error(Code::kFailedPrecondition, "weft: ", operation.label, " ran outside a launch");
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
  history_.Begin(device_, tag, operation.label);
  try {
    monitor_.CheckNews();
    work();
    history_.End(Record::State::kDone, transports_);
  } catch (...) {
    const Error cause = CurrentError();
    monitor_.Progress();
    launch_error_.emplace(cause.code(), "weft: ", operation.label, " failed: ", cause.what());
    history_.End(Record::State::kFailed, transports_);
    monitor_.Report(*launch_error_);
    throw *launch_error_;
  }
}

void Engine::Run(const Operation& operation, std::span<const Bytes> inputs,
                 std::span<const MutableBytes> outputs) {
  Perform(operation, inputs, [&] { RunAlgorithm(*this, operation, inputs, outputs); });
}

void Engine::Await(const Operation& operation, const std::function<bool(Duration)>& is_over) {
  Perform(operation, {}, [&] {
    std::vector<int> peers = operation.group->ordered.devices;
    if (peers.size() > 1) std::erase(peers, device_);
    while (!is_over(kLookAround)) {
      monitor_.CheckNews();
      monitor_.Waiting(peers);
    }
    monitor_.Progress();
  });
}

template <typename T>
void Engine::MakeLines(std::span<T> transfers, std::vector<Line<T>>& lines) {
  lines.clear();
  for (T& transfer : transfers) {
    if (lines.empty() || lines.back().next->peer != transfer.peer) {
      lines.push_back({&transfer, &transfer, nullptr});
    }
    ++lines.back().end;
  }
}

void Engine::Exchange(std::span<Send> sends, std::span<Receive> receives) {
  MakeLines(sends, sending_);
  MakeLines(receives, receiving_);
  spinner_.Reset();
  try {
    while (!sending_.empty() || !receiving_.empty()) {
      const bool sent = Advance(sending_);
      if (Advance(receiving_) || sent) {
        spinner_.Reset();
        monitor_.Progress();
      } else if (!spinner_.Pause()) {
        Sleep();
      }
    }
  } catch (...) {
    for (const Line<Send>& line : sending_) {
      if (line.channel != nullptr) line.channel->AbandonSend(*line.next);
    }
    throw;
  }
}

template <typename T>
bool Engine::Advance(std::vector<Line<T>>& lines) {
  bool moved = false;
  for (size_t i = 0; i < lines.size(); ++i) {
    Line<T>& line = lines[i];
    const int peer = line.next->peer;
    try {
      if (line.channel == nullptr && (line.channel = FindChannel(peer)) == nullptr) continue;
      moved |= Advance(*line.channel, *line.next);
    } catch (const LinkError& error) {
      monitor_.Lost(peer, error);
    }
    if (line.next->complete && ++line.next == line.end) lines.erase(lines.begin() + i--);
  }
  return moved;
}

bool Engine::Advance(Channel& channel, Send& send) {
  return channel.Push(activity_.tag, *activity_.label, send);
}

bool Engine::Advance(Channel& channel, Receive& receive) {
  const FrameHeader* header = channel.Incoming();
  if (header == nullptr) return false;
  if (header->tag == activity_.tag) return channel.Pull(receive);
  if (monitor_.IsStale(header->tag.launch)) return channel.Discard();
  monitor_.Disagree(receive.peer, header->tag, channel.incoming_label());
  return false;
}

Channel* Engine::FindChannel(int peer) {
  auto found = channels_.find(peer);
  if (found == channels_.end()) {
    // Only a fatal error may cut a call short: the peer keeps the link that it has answered.
    std::unique_ptr<Link> link = fabric_.Open({device_, peer, lane_}, [&] {
      monitor_.CheckFatal(peer);
      monitor_.Waiting({peer});
    });
    if (link == nullptr) return nullptr;
    std::lock_guard lock(channels_mutex_);
    found = channels_.try_emplace(peer, std::move(link)).first;
  }
  transports_ |= 1u << static_cast<int>(found->second.link().transport());
  return &found->second;
}

void Engine::Sleep() {
  monitor_.CheckNews();
  std::vector<pollfd> fds{{waker_->fd(), POLLIN, 0}};
  std::vector<int> peers;
  std::vector<std::pair<int, Link*>> links;
  bool sleep = true;
  int peer = -1;
  const auto watch = [&](const auto& lines, bool to_send) {
    for (const auto& line : lines) {
      const bool is_held_up = line.channel == nullptr || WaitsForPeer(*line.next) ||
                              (to_send && !line.channel->link().flushed());
      if (!is_held_up) continue;
      peers.push_back(peer = line.next->peer);
      if (line.channel == nullptr) continue;
      links.emplace_back(peer, &line.channel->link());
      sleep &= line.channel->link().BeginWait(to_send, fds);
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
  if (scratch_.size() < size) scratch_ = std::vector<std::byte>(size);
  return {scratch_.data(), size};
}

void Engine::CloseLinks() {
  for (auto& [peer, channel] : channels_) {
    if (channel.transport() != Transport::kLocal) channel.link().CloseSend();
  }
}

EngineStatus Engine::Status() const {
  EngineStatus status;
  {
    std::lock_guard lock(channels_mutex_);
    for (const auto& [peer, channel] : channels_) {
      status.links.push_back(
          {peer, Name(channel.transport()), channel.bytes_sent(), channel.bytes_received()});
    }
  }
  const std::vector<Record> records = history_.Latest();
  const Time now = Clock::now();
  for (const Record& record : records) {
    constexpr const char* kStates[] = {"running", "done", "failed"};
    const bool running = record.state == Record::State::kRunning;
    status.collectives.push_back(
        {.label = record.label,
         .launch = record.tag.launch.number,
         .bytes = record.tag.bytes,
         .transport = record.TransportNames(),
         .state = kStates[static_cast<int>(record.state)],
         .duration_us = ((running ? now : record.end) - record.start) / 1us,
         .age_us = (now - record.start) / 1us});
    if (running) status.current = record.tag.collective();
  }
  return status;
}

}  // namespace weft
