#include "job/node.h"

#include "job/diagnosis.h"
#include "job/flight.h"
#include "transport/tcp/checked.h"

namespace weft {
namespace {

constexpr Duration kHubLimit = 40s;

bool IsCrowded(const Topology& topology) {
  const Process& self = topology.process(topology.self());
  int devices = 0;
  for (int i = 0; i < topology.num_processes(); ++i) {
    if (topology.process(i).machine == self.machine) devices += topology.process(i).num_devices;
  }
  return self.num_devices > UsableCores() ||
         devices > static_cast<int>(std::thread::hardware_concurrency());
}

}  // namespace

Node::Node(Topology topology, std::unique_ptr<Listener> listener, Fabric::Options options,
           Duration timeout)
    : topology_(std::move(topology)),
      timeout_(timeout),
      crowded_(IsCrowded(topology_)),
      fabric_(topology_, options, timeout),
      membership_(topology_, [this] { fabric_.WakeAll(); }),
      listener_(std::move(listener)) {
  if (topology_.num_members() > 1 && topology_.self() == topology_.hub()) {
    hub_ = std::make_unique<Hub>(topology_, timeout);
  }
  if (listener_ == nullptr) return;
  CallHub();
  listener_->Start(options.security, std::bind_front(&Node::Answer, this));
}

void Node::CallHub() {
  const int self = topology_.self(), hub = topology_.hub();
  if (hub_) {
    auto [mine, hubs] = SocketPair();
    const auto connection = [](Fd& socket) {
      ConnectionPtr made = MakeCheckedConnection(std::move(socket));
      made->Settle();
      return made;
    };
    hub_->Admit(self, connection(hubs));
    membership_.Connect(connection(mine));
  }
  if (self == hub) return;
  const DeadlineCheck limit = GiveUpAfter(kHubLimit);
  const auto check = [&] {
    if (const std::optional<Error> why = membership_.WhyUnreachable(hub)) throw *why;
    limit();
  };
  const auto call = [&](Purpose purpose) {
    return fabric_.CallProcess(hub, {.purpose = purpose, .from = static_cast<int16_t>(self)},
                               check);
  };
  try {
    membership_.Connect(call(Purpose::kControl));
  } catch (const Error&) {
    const LinkError error = CurrentLinkError();
    const std::string cause = DescribeLoss(topology_, hub, error);
    if (!topology_.recoverable()) throw Error(error.code(), "weft: ", cause);
    return membership_.Lose(hub, cause);
  }
  try {
    call(Purpose::kLifeline);
  } catch (const Error&) {
    // Whatever has happened to the hub, the control connection will tell.
  }
}

Node::Lane::Lane(Node& node, int device, int lane)
    : watchdog(node.membership_, node.launch_order_, node.topology_, device, lane, node.timeout_),
      engine(node.fabric_, watchdog, device, lane, node.crowded_,
             lane == 0 ? MakeRecordedHistory(device) : std::make_shared<History>()) {}

Node::~Node() { Leave(false); }

Engine& Node::engine(int device, int lane) {
  if (!topology_.is_local(device)) {
    throw Error(Code::kInvalidArgument, "weft: device ", device, " is not in this process");
  }
  std::lock_guard lock(mutex_);
  return lanes_.try_emplace({device, lane}, *this, device, lane).first->second.engine;
}

void Node::NoteFailedLaunch(const Error& error) {
  std::lock_guard lock(mutex_);
  ++failed_launches_;
  if (!failed_launch_) failed_launch_ = error.what();
}

std::optional<std::string> Node::TakeFailedLaunch() {
  std::lock_guard lock(mutex_);
  return std::exchange(failed_launch_, std::nullopt);
}

void Node::Leave(bool explicitly) {
  std::lock_guard lock(mutex_);
  if (std::exchange(left_, true)) return;
  left_in_time_ = !membership_.failure();
  membership_.Leave(explicitly);
  for (auto& [key, lane] : lanes_) lane.engine.CloseLinks();
}

void Node::Linger(Duration limit, Duration grace) {
  if (hub_ && membership_.failure() && !hub_->WaitUntilAlone(grace)) membership_.Close();
  membership_.Flush();
  if (hub_) hub_->Outlive(limit);
}

void Node::Answer(const Hello& hello, ConnectionPtr connection) {
  if (IsQuery(hello.purpose)) {
    std::optional<Stacks> stacks = hello.purpose == Purpose::kStacks ? TakeStacks() : std::nullopt;
    NodeStatus status = Status();
    status.stacks = std::move(stacks);
    SendStatus(*connection, std::move(status));
  } else if (hello.purpose != Purpose::kControl) {
    fabric_.Answer(hello, std::move(connection));
  } else if (hub_) {
    fabric_.Adopt(*connection, hello);
    hub_->Admit(hello.from, std::move(connection));
  }
}

NodeStatus Node::Status(bool as_it_failed) const {
  NodeStatus status{.epoch = topology_.epoch(),
                    .processes = topology_.num_processes(),
                    .members = membership_.CountMembers()};
  if (const std::optional<Error> failure = membership_.failure()) status.failure = failure->what();
  std::lock_guard lock(mutex_);
  status.finished = as_it_failed ? left_in_time_ : left_;
  status.failed_launches = failed_launches_;
  as_it_failed &= status.failure.has_value();
  for (const auto& [key, lane] : lanes_) {
    EngineStatus engine = lane.engine.Status();
    if (as_it_failed && engine.failed) engine.current = engine.failed;
    status.ranks.push_back(MakeRankStatus(key.first, key.second, std::move(engine),
                                          lane.watchdog.Snapshot(as_it_failed)));
  }
  return status;
}

}  // namespace weft
