#include "collectives/rank.h"

#include "base/json.h"
#include "base/log.h"
#include "collectives/algorithms.h"

namespace weft {
namespace {

constexpr Duration kSpin = 4us;
constexpr Duration kYield = 200us;
constexpr int kSleepMs = 100;

// Whether a transfer waits for its peer, rather than for another transfer.
bool WaitsForPeer(const Send& send) { return send.size == send.done || send.Allowed() > 0; }
bool WaitsForPeer(const Receive& receive) {
  return receive.size == receive.done || receive.Allowed() >= receive.kernel.element_size;
}

}  // namespace

Rank::Rank(const Topology& topology, Fabric& fabric, Job& job, int device, int lane,
           Duration timeout, bool crowded)
    : topology_(topology),
      fabric_(fabric),
      job_(job),
      device_(device),
      lane_(lane),
      waker_(fabric.WakerOf(device, lane)),
      watchdog_(job, topology, activity_, device, lane == 0, timeout),
      spinner_(crowded ? Duration() : kSpin, kYield) {}

void Rank::BeginLaunch(const Roster& roster, uint64_t program) {
  activity_.roster = &roster;
  activity_.tag = {.launch = {roster.id, ++activity_.started[roster.id]}, .program = program};
  epoch_seen_ = 0;
}

void Rank::EndLaunch(const std::optional<Error>& error) {
  const LaunchId launch = activity_.tag.launch;
  if (error) {
    failed_[launch.roster] = launch.number;
    if (!job_.failure() && !job_.WhyAborted(launch)) {
      job_.Abort(launch, Cat("the launch failed on ", topology_.DescribeDevice(device_), ": ",
                             error->what()));
    }
  }
  activity_.roster = nullptr;
  launch_error_.reset();
}

void Rank::Run(const Operation& operation, std::span<const Bytes> inputs,
               std::span<const MutableBytes> outputs) {
  if (launch_error_) throw *launch_error_;
  if (activity_.roster == nullptr) {
    throw Error(Code::kFailedPrecondition, "weft: ", operation.label, " ran outside a launch");
  }
  Tag& tag = activity_.tag;
  tag = {tag.launch,        tag.program,    0, operation.index, operation.kind,
         operation.reducer, operation.dtype};
  for (const Bytes input : inputs) tag.bytes += input.size();
  activity_.label = &operation.label;
  transports_ = 0;
  history_.Begin(device_, tag, operation.label);
  try {
    if (const uint64_t epoch = job_.epoch(); epoch != epoch_seen_) {
      epoch_seen_ = epoch;
      watchdog_.CheckNews();
    }
    RunAlgorithm(*this, operation, inputs, outputs);
    history_.End(Record::State::kDone, transports_);
  } catch (...) {
    const Error cause = CurrentError();
    launch_error_.emplace(cause.code(), "weft: ", operation.label, " failed: ", cause.what());
    history_.End(Record::State::kFailed, transports_);
    // Python may never get to raise it. After the job's failure every launch says the same.
    if (topology_.num_processes() > 1 && !reported_failure_) {
      Log(LogLevel::kError, launch_error_->what());
    }
    reported_failure_ = job_.failure().has_value();
    throw *launch_error_;
  }
}

template <typename T>
void Rank::MakeLines(std::span<T> transfers, std::vector<Line<T>>& lines) {
  lines.clear();
  for (T& transfer : transfers) {
    if (lines.empty() || lines.back().next->peer != transfer.peer) {
      lines.push_back({&transfer, &transfer, nullptr});
    }
    ++lines.back().end;
  }
}

void Rank::Exchange(std::span<Send> sends, std::span<Receive> receives) {
  MakeLines(sends, sending_);
  MakeLines(receives, receiving_);
  spinner_.Reset();
  try {
    while (!sending_.empty() || !receiving_.empty()) {
      const bool sent = Advance(sending_);
      if (Advance(receiving_) || sent) {
        spinner_.Reset();
        watchdog_.Progress();
      } else if (!spinner_.Pause()) {
        Sleep();
      }
    }
  } catch (...) {
    watchdog_.Progress();
    for (const Line<Send>& line : sending_) {
      if (line.channel != nullptr) line.channel->AbandonSend(*line.next);
    }
    throw;
  }
}

template <typename T>
bool Rank::Advance(std::vector<Line<T>>& lines) {
  bool moved = false;
  for (size_t i = 0; i < lines.size(); ++i) {
    Line<T>& line = lines[i];
    const int peer = line.next->peer;
    try {
      if (line.channel == nullptr && (line.channel = FindChannel(peer)) == nullptr) continue;
      moved |= Advance(*line.channel, *line.next);
    } catch (const LinkError& error) {
      watchdog_.Lost(peer, error);
    }
    if (line.next->complete && ++line.next == line.end) lines.erase(lines.begin() + i--);
  }
  return moved;
}

bool Rank::Advance(Channel& channel, Send& send) {
  return channel.Push(activity_.tag, *activity_.label, send);
}

bool Rank::Advance(Channel& channel, Receive& receive) {
  const FrameHeader* header = channel.Incoming();
  if (header == nullptr) return false;
  if (header->tag == activity_.tag) return channel.Pull(receive);
  const auto failed = failed_.find(header->tag.launch.roster);
  if (failed != failed_.end() && header->tag.launch.number <= failed->second) {
    return channel.Discard();
  }
  watchdog_.Disagree(receive.peer, header->tag, channel.incoming_label());
}

Channel* Rank::FindChannel(int peer) {
  auto found = channels_.find(peer);
  if (found == channels_.end()) {
    // Only the job's failure may cut a call short: the peer keeps the link that it has answered.
    std::unique_ptr<Link> link = fabric_.Open({device_, peer, lane_}, [&] {
      if (std::optional<Error> failure = job_.failure()) throw *failure;
      watchdog_.Waiting({peer});
    });
    if (link == nullptr) return nullptr;
    std::lock_guard lock(channels_mutex_);
    found = channels_.try_emplace(peer, std::move(link)).first;
  }
  transports_ |= 1u << static_cast<int>(found->second.link().transport());
  return &found->second;
}

void Rank::Sleep() {
  watchdog_.CheckNews();
  std::vector<pollfd> fds{{waker_->fd(), POLLIN, 0}};
  std::vector<int> peers;
  std::vector<std::pair<int, Link*>> links;
  bool sleep = true;
  int peer = -1;
  const auto watch = [&](const auto& lines, bool to_send) {
    for (const auto& line : lines) {
      if (line.channel != nullptr && !WaitsForPeer(*line.next)) continue;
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
    watchdog_.Lost(peer, error);
  }
  watchdog_.Waiting(peers);
}

MutableBytes Rank::Scratch(size_t size) {
  if (scratch_.size() < size) scratch_ = std::vector<std::byte>(size);
  return {scratch_.data(), size};
}

void Rank::CloseLinks() {
  for (auto& [peer, channel] : channels_) {
    if (!topology_.is_local(peer)) channel.link().CloseSend();
  }
}

std::string Rank::Status() const {
  std::string links, latest, peers;
  const auto add = [](std::string& list, const auto&... parts) {
    list += Cat(list.empty() ? "" : ",", parts...);
  };
  {
    std::lock_guard lock(channels_mutex_);
    for (const auto& [peer, channel] : channels_) {
      add(links, R"({"peer":)", peer, R"(,"transport":")", Name(channel.transport()),
          R"(","bytes_sent":)", channel.bytes_sent(), R"(,"bytes_received":)",
          channel.bytes_received(), "}");
    }
  }
  const Time now = Clock::now();
  for (const Record& record : history_.Latest()) {
    constexpr const char* kStates[] = {"running", "done", "failed"};
    const Time end = record.state == Record::State::kRunning ? now : record.end;
    add(latest, R"({"label":)", JsonString(record.label), R"(,"launch":)", record.tag.launch.number,
        R"(,"bytes":)", record.tag.bytes, R"(,"transport":")", record.TransportNames(),
        R"(","state":")", kStates[static_cast<int>(record.state)], R"(","duration_us":)",
        (end - record.start) / 1us, R"(,"age_us":)", (now - record.start) / 1us, "}");
  }
  const Stall stall = watchdog_.Snapshot();
  for (const int peer : stall.peers) add(peers, peer);
  return Cat(R"({"device":)", device_, R"(,"lane":)", lane_, R"(,"links":[)", links,
             R"(],"collectives":[)", latest, R"(],"waiting_for":[)", peers, R"(],"waited_ms":)",
             stall.waited_ms, "}");
}

}  // namespace weft
