// Sets a link up in three steps: make a queue pair, connect it, and probe it. After each, the two
// ends swap a report over the connection. So they always agree on whether to go on, and each knows
// why the other stopped.
#include <map>
#include <mutex>

#include "base/log.h"
#include "transport/rdma/host.h"
#include "transport/rdma/rdma_link.h"
#include "transport/rdma/survey.h"

namespace weft::rdma {
namespace {

// Long enough for a lost packet to be sent again.
constexpr Duration kProbeLimit = 5s;
// A failed probe may have met a passing fault, so it doesn't count for ever.
constexpr Duration kRemembered = 10min;
// A packet of the largest MTU, which a misconfigured switch would drop.
constexpr size_t kProbeSize = 4096;
static_assert(kProbeSize <= kSmallestRing);

struct Report {
  Endpoint endpoint;
  std::array<char, 464> fault{};  // Empty if the step worked.
};

// Does `step` and swaps reports. Returns the peer's endpoint if it worked at both ends.
template <typename Step>
Endpoint Together(Connection& connection, const DeadlineCheck& check_deadline, Step step) {
  Report mine, theirs;
  std::string fault;
  try {
    mine.endpoint = step();
  } catch (const RdmaUnavailable& error) {
    fault = error.what();
    fault.copy(mine.fault.data(), mine.fault.size());
  }
  connection.SendAll(BytesOf(mine), check_deadline);
  connection.ReceiveAll(MutableBytesOf(theirs), check_deadline);
  theirs.fault.back() = '\0';
  if (!fault.empty()) throw RdmaUnavailable(fault);
  if (theirs.fault[0] != '\0') throw RdmaUnavailable("at its end, ", theirs.fault.data());
  return theirs.endpoint;
}

// The acknowledgement comes from the peer's adapter, so the peer's process need not be running.
void Probe(QueuePair& pair, const Endpoint& peer, const DeadlineCheck& check_deadline) {
  const auto fail = [&](const std::string& how) {
    throw RdmaUnavailable("a probe from ", GidText(pair.endpoint().gid), " to ", GidText(peer.gid),
                          " ", how,
                          ". Check that these ports are on one network and that it passes ",
                          "their MTU, or choose others with WEFT_RDMA_DEVICE.");
  };
  Log(LogLevel::kDebug, "probing ", GidText(peer.gid));
  pair.Write(0, std::min(kProbeSize, pair.largest_message()), std::nullopt);
  for (const Time deadline = Clock::now() + kProbeLimit;; check_deadline()) {
    const bool late = Clock::now() > deadline;
    pollfd event{pair.Arm(), POLLIN, 0};
    if (const std::span<const ibv_wc> done = pair.Poll(); !done.empty()) {
      if (done[0].status == IBV_WC_SUCCESS) return;
      fail(Cat("failed (", Verbs().wc_status_str(done[0].status), ")"));
    }
    if (late) fail(Cat("got no answer in ", WholeSeconds(kProbeLimit), " s"));
    poll(&event, 1, 100);
    pair.Disarm();
  }
}

class Port final : public RdmaPort {
 public:
  explicit Port(std::shared_ptr<const Adapter> adapter) : adapter_(std::move(adapter)) {}

  const Choice& choice() const override { return adapter_->choice; }

  std::unique_ptr<Link> Connect(ConnectionPtr& connection,
                                const DeadlineCheck& check_deadline) override {
    std::unique_ptr<QueuePair> pair;
    const Endpoint peer = Together(*connection, check_deadline, [&] {
      pair = std::make_unique<QueuePair>(adapter_);
      return pair->endpoint();
    });
    try {
      Together(*connection, check_deadline, [&] {
        CheckNotUnreachable(peer.gid);
        pair->Connect(peer);
        return pair->endpoint();
      });
      Together(*connection, check_deadline, [&] {
        Probe(*pair, peer, check_deadline);
        return pair->endpoint();
      });
    } catch (const RdmaUnavailable& error) {
      std::lock_guard lock(mutex_);
      unreachable_.try_emplace(peer.gid, error, Clock::now() + kRemembered);
      throw;
    }
    Log(LogLevel::kDebug, "RDMA link to ", GidText(peer.gid), " in traffic class ",
        pair->traffic_class(), ", with rings of ", pair->ring_size(), " bytes");
    return MakeRdmaLink(std::move(pair), std::move(connection));
  }

 private:
  void CheckNotUnreachable(const Gid& gid) {
    std::lock_guard lock(mutex_);
    std::erase_if(unreachable_, [](const auto& each) { return each.second.second < Clock::now(); });
    if (unreachable_.contains(gid)) throw unreachable_.at(gid).first;
  }

  std::shared_ptr<const Adapter> adapter_;
  std::mutex mutex_;
  // By GID, which all the processes on a host's port share: why, and until when.
  std::map<Gid, std::pair<RdmaUnavailable, Time>> unreachable_;
};

}  // namespace
}  // namespace weft::rdma

namespace weft {

std::shared_ptr<RdmaPort> OpenRdmaPort(const rdma::Options& options, const std::string& address,
                                       int local_index) {
  const std::vector<rdma::PortInfo> ports = rdma::SurveyPorts();
  const rdma::Locality locality{address, local_index, rdma::OwnNodes(),
                                rdma::PortOfAddress(address)};
  const auto adapter =
      std::make_shared<const rdma::Adapter>(rdma::Choose(ports, options, locality), options);
  // A port that can't make even one queue pair is not announced to the job.
  const rdma::QueuePair trial(adapter);
  const rdma::Choice& choice = adapter->choice;
  Log(LogLevel::kInfo, "RDMA uses ", choice.name(), " (", choice.gid.type, ", ",
      rdma::GidText(choice.gid.gid), "): ", choice.reason,
      choice.skipped.empty() ? "" : ". Skipped: ", choice.skipped);
  return std::make_shared<rdma::Port>(adapter);
}

}  // namespace weft
