#include "job/diagnosis.h"

#include <deque>
#include <iomanip>
#include <set>

#include "collectives/label.h"

namespace weft {
namespace {

// Heartbeats are snapshots from different moments, so only long stalls count towards a deadlock.
constexpr int kSettledMs = 1500;

bool HasStarted(const Stall& stall, LaunchId launch) {
  return std::ranges::any_of(stall.started, [&](LaunchId latest) {
    return latest.clique == launch.clique && latest.number >= launch.number;
  });
}

const Stall* FindSettled(const Stalls& stalls, int device) {
  const auto found = stalls.find(device);
  return found != stalls.end() && found->second->waited_ms >= kSettledMs ? found->second : nullptr;
}

// Whether `from` can't go on before `goal` does. A peer that is past the launch has sent its part,
// which is then only late, so the chain stops there.
bool DependsOn(const Stalls& stalls, const Stall& from, const Stall& goal) {
  std::set<int> seen{from.device};
  for (std::deque<const Stall*> queue{&from}; !queue.empty(); queue.pop_front()) {
    const LaunchId launch = queue.front()->tag.launch;
    for (const int device : queue.front()->peers) {
      const Stall* peer = FindSettled(stalls, device);
      if (peer == nullptr || (peer->tag.launch != launch && HasStarted(*peer, launch))) continue;
      if (peer == &goal) return true;
      if (seen.insert(device).second) queue.push_back(peer);
    }
  }
  return false;
}

std::string Describe(const Topology& topology, const Stall& a, const Stall& b) {
  return DescribeDisagreement(topology, a.device, a.tag, a.label, b.device, b.tag, b.label);
}

std::string DescribeNetworksFault(const std::string& here, const std::string& there,
                                  const char* connection, const LinkError& error) {
  if (IsDamage(error)) {
    const bool was_sent = error.kind() == LinkError::Kind::kRejected;
    return Cat("data from ", was_sent ? here : there, " to ", was_sent ? there : here,
               " was damaged on their ", connection, ": ", error.what(),
               ". Check the adapters, cables and switches between these hosts.");
  }
  return Cat("the ", connection, " between ", here, " and ", there,
             " broke while both were alive: ", error.what(),
             ". Look for a NAT, a firewall or a proxy between these hosts.");
}

}  // namespace

std::optional<std::string> FindDeadlock(const Stalls& stalls, const Topology& topology) {
  std::map<LaunchId, const Stall*> first_in_launch;
  for (const auto& [device, stall] : stalls) {
    const Stall* first = first_in_launch.try_emplace(stall->tag.launch, stall).first->second;
    if (first->tag.program != stall->tag.program) return Describe(topology, *first, *stall);
    if (stall->waited_ms < kSettledMs) continue;
    for (const int other : stall->peers) {
      const Stall* peer = FindSettled(stalls, other);
      if (peer != nullptr && peer->tag.launch.clique != stall->tag.launch.clique &&
          !HasStarted(*peer, stall->tag.launch) && DependsOn(stalls, *peer, *stall)) {
        return Describe(topology, *stall, *peer);
      }
    }
  }
  return std::nullopt;
}

std::string DescribeDisagreement(const Topology& topology, int first, const Tag& first_tag,
                                 const std::string& first_label, int second, const Tag& second_tag,
                                 const std::string& second_label) {
  if (first > second) {
    return DescribeDisagreement(topology, second, second_tag, second_label, first, first_tag,
                                first_label);
  }
  if (first_tag.launch == second_tag.launch && first_tag.failures != second_tag.failures) {
    const auto key = [](const Tag& tag) {
      return std::pair(tag.failures.count, tag.failures.latest);
    };
    if (key(first_tag) < key(second_tag)) std::swap(first, second);
    return Cat("an earlier launch failed on ", topology.DescribeProcess(topology.owner(first)),
               " after it had succeeded on ", topology.DescribeProcess(topology.owner(second)),
               ", so they may now be at different steps. See the log of the first for that error, "
               "and restart the job.");
  }
  const auto side = [](const Tag& tag, const std::string& label) {
    return WithDetails(
        label, Cat("launch ", tag.launch.number, ", collective ", tag.index, ", program ", std::hex,
                   std::setfill('0'), std::setw(8), tag.program >> 32));
  };
  return Cat(topology.DescribeDevice(first), " and ", topology.DescribeDevice(second),
             " disagree: ", side(first_tag, first_label), " against ",
             side(second_tag, second_label),
             first_tag.launch.clique == second_tag.launch.clique ? "" : ", on other devices",
             ". Every process must run the same programs in the same order.");
}

bool IsDamage(const LinkError& error) {
  return error.kind() == LinkError::Kind::kDamaged || error.kind() == LinkError::Kind::kRejected;
}

bool IsNetworksFault(const LinkError& error) {
  using enum LinkError::Kind;
  return IsDamage(error) || error.kind() == kBroken || error.kind() == kCut;
}

std::string DescribeLoss(const Topology& topology, int device, int peer, const LinkError& error) {
  if (!IsNetworksFault(error)) return DescribeLoss(topology, topology.owner(peer), error);
  return DescribeNetworksFault(topology.DescribeDevice(device), topology.DescribeDevice(peer),
                               "TCP link", error);
}

std::string DescribeLoss(const Topology& topology, int process, const LinkError& error) {
  using enum LinkError::Kind;
  if (IsNetworksFault(error)) {
    return DescribeNetworksFault(topology.DescribeProcess(topology.self()),
                                 topology.DescribeProcess(process), "control connection", error);
  }
  const char* advice = error.kind() == kClosed   ? ". It probably crashed: see its log."
                       : error.kind() == kSilent ? ". Check its host and the network."
                                                 : ".";
  return Cat(topology.DescribeProcess(process), " ", error.what(), advice);
}

std::string DescribeSilence(const Topology& topology, int process) {
  return Cat(topology.DescribeProcess(process),
             " does not respond: it is frozen or cut off from the network.");
}

}  // namespace weft
