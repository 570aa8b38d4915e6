#include "transport/resumer.h"

#include "base/log.h"

namespace weft {
namespace {

// How often sockets that nobody is using are looked at.
constexpr int kWatchMs = 100;
constexpr Duration kCallLimit = 1s;
// For a peer that answers only once the time is up, as after a freeze.
constexpr int kLateCalls = 3;
constexpr size_t kLinkHistory = 256 << 10;
constexpr size_t kControlHistory = 16 << 10;

LinkError Broken(const char* how) { return LinkError(LinkError::Kind::kBroken, how); }

constexpr char kForgotten[] = "it was reset, and one end had given it up or never had it";

struct Deciding {
  ~Deciding() {
    if (wire != nullptr) wire->EndOffer(offer);
  }

  Wire* wire;
  uint64_t offer;
};

}  // namespace

// One with no offer only asks how far the peer has got.
struct Resumer::Request {
  Wire::Progress progress;
  Hello hello;
  uint32_t unused = 0;
};

// If its offer is the request's, both ends go on with this socket or both give up.
struct Resumer::Reply {
  Wire::Progress progress;
  uint64_t is_known = 0;
};

Resumer::Resumer(const Topology& topology, const Security& security, Orphan on_orphan)
    : topology_(topology), security_(security), on_orphan_(std::move(on_orphan)) {}

void Resumer::Stop() {
  stopping_ = true;
  if (std::lock_guard lock(mutex_); waker_) waker_->Wake();
  crew_.Stop();
}

void Resumer::Keep(const std::shared_ptr<Wire>& wire, const Hello& hello, int process,
                   bool calling) {
  std::lock_guard lock(mutex_);
  if (!waker_) {
    waker_ = std::make_shared<Waker>();
    crew_.Start([this] { Watch(); });
  }
  wire->MakeResumable(waker_, hello.purpose == Purpose::kLink ? kLinkHistory : kControlHistory);
  if (hello.purpose == Purpose::kLifeline) lifelines_[process] = wire;
  kept_[hello.nonce].reset(new Kept{wire, hello, process, calling});
}

DeadlineCheck Resumer::Limit(Duration limit) const {
  return [this, check = GiveUpAfter(limit)] { crew_.CheckRunning(), check(); };
}

void Resumer::Watch() {
  std::vector<std::shared_ptr<Kept>> all;
  std::vector<pollfd> fds;
  while (!stopping_) {
    all.clear();
    {
      std::lock_guard lock(mutex_);
      std::erase_if(kept_, [](const auto& entry) { return entry.second->wire.expired(); });
      for (const auto& [nonce, kept] : kept_) all.push_back(kept);
    }
    fds = {{waker_->fd(), POLLIN, 0}};
    for (const std::shared_ptr<Kept>& kept : all) {
      const std::shared_ptr<Wire> wire = kept->wire.lock();
      if (!wire) continue;
      wire->Attend(kept->hello.purpose != Purpose::kLifeline);
      if (wire->is_resending()) fds.push_back(wire->Watch(POLLOUT));
      const std::optional<LinkError> fault = wire->fault();
      try {
        if (const uint64_t question = wire->TakeQuestion()) {
          crew_.Start([=, this] { Ask(*kept, question); });
        }
        if (!fault || kept->is_mending.exchange(true)) continue;
        crew_.Start([=, this] {
          Mend(*kept, *fault);
          kept->is_mending = false;
        });
      } catch (const std::exception&) {  // There is no thread to be had.
        if (fault) wire->Lose(*fault);
      }
    }
    poll(fds.data(), fds.size(), kWatchMs);
    waker_->Clear();
  }
}

std::shared_ptr<Wire> Resumer::LifelineTo(int process) {
  std::lock_guard lock(mutex_);
  const auto found = lifelines_.find(process);
  return found == lifelines_.end() || found->second->is_lost() ? nullptr : found->second;
}

void Resumer::Mend(const Kept& kept, const LinkError& fault) {
  const bool is_control = kept.hello.purpose == Purpose::kControl;
  const std::shared_ptr<Wire> lifeline = is_control ? LifelineTo(kept.process) : nullptr;
  // Otherwise it calls once: it has waited long enough, or nothing else would tell of a death.
  const bool persists =
      fault.kind() == LinkError::Kind::kClosed && (!is_control || lifeline != nullptr);
  const Time deadline = Clock::now() + kResumeLimit;
  uint64_t beaten = 0;
  int late_answers = 0;
  for (Duration pause = 2ms; !stopping_; pause = std::min<Duration>(2 * pause, 100ms)) {
    bool has_answered = false;
    std::string obstacle = "did not take it up";
    try {
      // A port that accepts has a process behind it, though that may be frozen for now.
      const bool may_detour = !persists || Clock::now() > deadline - kResumeLimit / 2;
      const ConnectionPtr connection = CallPeer(kept, may_detour, Limit(kSilenceLimit));
      has_answered = true;
      beaten = Offer(kept, *connection, beaten);
    } catch (...) {
      obstacle = CurrentError().what();
      Log(LogLevel::kDebug, "cannot resume a connection yet: process ", kept.process, " ",
          obstacle);
    }
    const std::shared_ptr<Wire> wire = kept.wire.lock();
    if (!wire || !wire->fault()) return;
    if (!wire->is_deciding()) {
      const bool is_dead = lifeline && lifeline->is_closed_by_peer();
      if (!has_answered && (is_dead || !persists)) return wire->Lose(fault);
      if (Clock::now() > deadline && (!has_answered || ++late_answers > kLateCalls)) {
        return wire->Lose(LinkError(LinkError::Kind::kCut, "it was cut, and when called again, ",
                                    "process ", kept.process, " ", obstacle,
                                    ". If it has died since, see its log"));
      }
    }
    crew_.Pause(pause);
    if (!wire->fault()) return;
  }
}

ConnectionPtr Resumer::CallPeer(const Kept& kept, bool may_detour,
                                const DeadlineCheck& check_deadline) {
  const Process& peer = topology_.process(kept.process);
  const auto call = [&](const Path& path) {
    Hello hello{.purpose = Purpose::kResume, .epoch = kept.hello.epoch};
    return Call([&] { return ConnectTcp(path.to, peer.port, Limit(kCallLimit), path.from); }, hello,
                security_, check_deadline);
  };
  const Path own = peer.path(kept.hello.path);
  try {
    return call(own);
  } catch (const LinkError& error) {
    if (kept.hello.path == 0 || !may_detour) throw;
    ConnectionPtr connection = call(peer.path(0));
    Log(has_warned_of_detour_.exchange(true) ? LogLevel::kInfo : LogLevel::kWarning, "the network ",
        own.Describe(), " has failed: ", topology_.DescribeProcess(kept.process), " ", error.what(),
        " there. Its connections move to ", peer.path(0).to,
        ", so large collectives may be slower. Check those interfaces.");
    return connection;
  }
}

uint64_t Resumer::Offer(const Kept& kept, Connection& connection, uint64_t beaten) {
  const DeadlineCheck check_deadline = Limit(kSilenceLimit);
  const std::shared_ptr<Wire> wire = kept.wire.lock();
  const auto mine = wire ? wire->MakeOffer(beaten, kept.calling) : std::nullopt;
  if (!mine) return beaten;
  const Deciding deciding{wire.get(), mine->offer};
  connection.SendAll(BytesOf(Request{*mine, kept.hello}), check_deadline);
  Reply reply;
  connection.ReceiveAll(MutableBytesOf(reply), check_deadline);
  if (!reply.is_known) {
    wire->Lose(Broken(kForgotten));
  } else if (reply.progress.offer == mine->offer) {
    Conclude(kept, connection, *mine, reply.progress);
  }
  return reply.progress.offer;
}

void Resumer::Ask(const Kept& kept, uint64_t question) {
  const DeadlineCheck check_deadline = Limit(kResumeLimit);
  const ConnectionPtr connection = CallPeer(kept, true, check_deadline);
  connection->SendAll(BytesOf(Request{.hello = kept.hello}), check_deadline);
  Reply reply;
  connection->ReceiveAll(MutableBytesOf(reply), check_deadline);
  const std::shared_ptr<Wire> wire = kept.wire.lock();
  if (wire && reply.is_known) wire->Answer(question, reply.progress.written);
}

void Resumer::Answer(ConnectionPtr connection) {
  crew_.Start([this, shared = std::shared_ptr(std::move(connection))] { Consider(*shared); });
}

void Resumer::Consider(Connection& connection) {
  const DeadlineCheck check_deadline = Limit(kSilenceLimit);
  Request request;
  connection.ReceiveAll(MutableBytesOf(request), check_deadline);
  std::shared_ptr<Kept> kept;
  if (std::lock_guard lock(mutex_); kept_.contains(request.hello.nonce)) {
    kept = kept_.at(request.hello.nonce);
  }
  const std::shared_ptr<Wire> wire = kept ? kept->wire.lock() : nullptr;
  const bool is_taken = wire && wire->TakeOffer(request.progress);
  const Deciding deciding{is_taken ? wire.get() : nullptr, request.progress.offer};
  Reply reply;
  if (wire && !wire->is_lost()) reply = {wire->progress(), true};
  connection.SendAll(BytesOf(reply), check_deadline);
  if (!kept) on_orphan_(request.hello, Broken(kForgotten));
  if (is_taken && reply.progress.offer == request.progress.offer) {
    Conclude(*kept, connection, reply.progress, request.progress);
  }
}

void Resumer::Conclude(const Kept& kept, Connection& connection, const Wire::Progress& mine,
                       const Wire::Progress& theirs) {
  const std::shared_ptr<Wire> wire = kept.wire.lock();
  if (!wire) return;
  if (theirs.received < mine.oldest || mine.received < theirs.oldest) {
    return wire->Lose(Broken("it was reset, and bytes that had been acknowledged were lost"));
  }
  if (!wire->Attach(connection.wire()->Release(), mine.offer, theirs.received)) return;
  if (kept.hello.purpose == Purpose::kLifeline) return;
  Log(has_warned_.exchange(true) ? LogLevel::kInfo : LogLevel::kWarning, "the ",
      kept.hello.purpose == Purpose::kLink ? "TCP link" : "control connection", " to ",
      topology_.DescribeProcess(kept.process),
      " was cut, as by a NAT or a firewall, and has been resumed with nothing lost.");
}

}  // namespace weft
