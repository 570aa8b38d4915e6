#include "collectives/node.h"

#include "base/json.h"
#include "collectives/control/diagnosis.h"

namespace weft {
namespace {

constexpr Duration kHubLimit = 40s;
constexpr uint32_t kMaxStatusSize = 64 << 20;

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

Node::Node(Topology topology, std::unique_ptr<Switchboard> switchboard, Fabric::Options options,
           Duration timeout)
    : topology_(std::move(topology)),
      timeout_(timeout),
      crowded_(IsCrowded(topology_)),
      fabric_(topology_, options, timeout),
      job_(topology_, [this] { fabric_.WakeAll(); }),
      switchboard_(std::move(switchboard)) {
  if (switchboard_ == nullptr) return;
  if (topology_.self() == 0) {
    hub_ = std::make_unique<Hub>(topology_, timeout);
    auto [mine, hubs] = SocketPair();
    hub_->Admit(0, std::move(hubs));
    job_.Connect(std::move(mine));
  } else {
    try {
      const Hello hello{.purpose = Purpose::kControl, .from = topology_.self()};
      job_.Connect(fabric_.CallProcess(0, hello, GiveUpAfter(kHubLimit)));
    } catch (const LinkError& error) {
      throw Error(error.code(), "weft: ", DescribeLoss(topology_, 0, error));
    }
  }
  switchboard_->Start(options.keys,
                      [this](const Hello& hello, Fd socket) { Answer(hello, std::move(socket)); });
}

Node::~Node() { Leave(false); }

Rank& Node::rank(int device, int lane) {
  if (!topology_.is_local(device)) {
    throw Error(Code::kInvalidArgument, "weft: device ", device, " is not in this process");
  }
  std::lock_guard lock(mutex_);
  auto found = ranks_.find({device, lane});
  if (found == ranks_.end()) {
    auto rank = std::make_unique<Rank>(topology_, fabric_, job_, device, lane, timeout_, crowded_);
    found = ranks_.emplace(std::pair(device, lane), std::move(rank)).first;
  }
  return *found->second;
}

void Node::Leave(bool explicitly) {
  std::lock_guard lock(mutex_);
  if (std::exchange(left_, true)) return;
  job_.Leave(explicitly);
  for (const auto& [key, rank] : ranks_) rank->CloseLinks();
}

void Node::Linger(Duration limit, Duration grace) {
  if (hub_ && job_.failure() && !hub_->WaitUntilAlone(grace)) job_.Close();
  job_.Flush();
  if (hub_) hub_->Outlive(limit);
}

void Node::Answer(const Hello& hello, Fd socket) {
  if (hello.purpose == Purpose::kLink) {
    fabric_.Answer(hello, std::move(socket));
  } else if (hello.purpose == Purpose::kControl && hub_) {
    hub_->Admit(hello.from, std::move(socket));
  } else if (hello.purpose == Purpose::kStatus) {
    const std::string status = Status();
    const Patience patience = GiveUpAfter(2s);
    SendAll(socket, BytesOf(static_cast<uint32_t>(status.size())), patience);
    SendAll(socket, std::as_bytes(std::span(status)), patience);
  }
}

std::string Node::Status() const {
  const std::optional<Error> failure = job_.failure();
  std::lock_guard lock(mutex_);
  std::string ranks;
  for (const auto& [key, rank] : ranks_) ranks += Cat(ranks.empty() ? "" : ",", rank->Status());
  return Cat(R"({"failure":)", failure ? JsonString(failure->what()) : "null", R"(,"finished":)",
             left_ ? "true" : "false", R"(,"ranks":[)", ranks, "]}");
}

std::string QueryStatus(const std::string& address, int port, const Keys& keys, Duration limit) {
  const Patience patience = GiveUpAfter(limit);
  const Fd socket = Call([&] { return ConnectTcp(address, port, patience); },
                         {.purpose = Purpose::kStatus}, keys, patience);
  uint32_t size;
  ReceiveAll(socket, MutableBytesOf(size), patience);
  if (size > kMaxStatusSize) throw LinkError("sent a status of ", size, " bytes");
  std::string status(size, '\0');
  ReceiveAll(socket, std::as_writable_bytes(std::span(status)), patience);
  return status;
}

}  // namespace weft
