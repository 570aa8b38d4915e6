#include "transport/rdma/choice.h"

#include <arpa/inet.h>

#include <charconv>
#include <functional>
#include <iomanip>

#include "transport/rdma.h"

namespace weft::rdma {
namespace {

struct Wanted {
  std::string device;
  std::optional<int> port, gid;
  std::optional<uint16_t> partition_key;
};

Wanted ParseWanted(const std::string& text) {
  size_t at = std::min(text.find(':'), text.size());
  Wanted wanted{text.substr(0, at)};
  for (std::optional<int>* field : {&wanted.port, &wanted.gid}) {
    if (at == text.size() || text[at] != ':') break;
    const auto [end, error] =
        std::from_chars(text.data() + at + 1, text.data() + text.size(), field->emplace());
    if (error != std::errc()) break;
    at = end - text.data();
  }
  if (at != text.size()) {
    throw RdmaUnavailable("WEFT_RDMA_DEVICE is '", text,
                          "', but must be name[:port[:gid]], such as mlx5_0:1:3.");
  }
  return wanted;
}

bool IsIpv4(const Gid& gid) {
  constexpr uint8_t kPrefix[] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return std::ranges::equal(std::span(gid).first<12>(), kPrefix);
}

bool IsLinkLocal(const Gid& gid) {
  return IsIpv4(gid) ? gid[12] == 169 && gid[13] == 254 : gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80;
}

// An address that is missing counts as an IPv4 one.
Gid GidOf(const std::string& address) {
  Gid gid{};
  if (inet_pton(AF_INET6, address.c_str(), gid.data()) == 1) return gid;
  gid[10] = gid[11] = 0xff;
  inet_pton(AF_INET, address.c_str(), &gid[12]);
  return gid;
}

// Indices differ between hosts, so choose by what an entry says. Both ends need the same IP
// version, and the processes' own addresses already agree on that.
const GidEntry* BestGid(const PortInfo& port, const Gid& own) {
  if (port.link_layer != kEthernet) return port.gids.empty() ? nullptr : &port.gids.front();
  const auto merit = [&](const GidEntry& entry) {
    if (entry.type != kRoceV2 || IsLinkLocal(entry.gid)) return 0;
    return entry.gid == own ? 3 : IsIpv4(entry.gid) == IsIpv4(own) ? 2 : 1;
  };
  const auto best = std::ranges::max_element(port.gids, {}, merit);
  return best != port.gids.end() && merit(*best) > 0 ? &*best : nullptr;
}

const GidEntry* FindGid(const PortInfo& port, int index) {
  const auto found = std::ranges::find(port.gids, index, &GidEntry::index);
  return found == port.gids.end() ? nullptr : &*found;
}

void Append(std::string& list, const char* separator, const std::string& item) {
  list += list.empty() ? item : separator + item;
}

std::string WhyNoGid(const PortInfo& port, const Wanted& wanted) {
  if (wanted.gid) {
    std::string indices;
    for (const GidEntry& entry : port.gids) Append(indices, ", ", Cat(entry.index));
    return Cat("has no GID ", *wanted.gid, " (it has ", indices.empty() ? "none" : indices, ")");
  }
  if (port.link_layer != kEthernet) return "has no GID";
  return "has no routable RoCE v2 GID (give its network interface an IP address)";
}

// A port may be both a full and a limited member, and then it had better be the first.
std::optional<int> FindPartition(const PortInfo& port, std::optional<uint16_t> key) {
  const std::vector<uint16_t>& keys = port.partition_keys;
  if (!key) return keys.empty() ? std::nullopt : std::optional(0);
  for (const int form : {*key | kFullMember, *key & ~kFullMember}) {
    const auto found = std::ranges::find(keys, form);
    if (found != keys.end()) return found - keys.begin();
  }
  return std::nullopt;
}

std::string WhyNoPartition(const PortInfo& port, const Wanted& wanted) {
  if (!wanted.partition_key) return "is in no partition";
  std::string keys;
  for (const uint16_t key : port.partition_keys) {
    if ((key & ~kFullMember) != 0) Append(keys, ", ", PartitionText(key));
  }
  return Cat("is not in partition ", PartitionText(*wanted.partition_key),
             " of WEFT_RDMA_PKEY (it has ", keys.empty() ? "none" : keys, ")");
}

bool HasAddress(const PortInfo& port, const Locality& locality) {
  const Gid own = GidOf(locality.address);
  return std::ranges::any_of(port.gids, [&](const GidEntry& entry) {
    if (port.link_layer == kEthernet) return entry.gid == own;
    return locality.port && std::ranges::equal(std::span(entry.gid).last<8>(), *locality.port);
  });
}

Choice Prefer(std::vector<Choice> usable, const Locality& locality) {
  std::string reason = usable.size() == 1 ? "the only usable port" : "";
  const auto narrow = [&](const char* why, auto is_better) {
    if (std::ranges::none_of(usable, is_better)) return;
    if (std::erase_if(usable, std::not_fn(is_better)) > 0) Append(reason, "; ", why);
  };
  narrow("it has this process's address",
         [&](const Choice& each) { return HasAddress(each.port, locality); });
  narrow("it is on this process's NUMA node",
         [&](const Choice& each) { return locality.nodes.contains(each.port.node); });
  // Processes on ports of different fabrics could not reach each other.
  std::erase_if(usable, [first = usable.front()](const Choice& each) {
    return each.port.link_layer != first.port.link_layer ||
           (each.port.link_layer != kEthernet && !InOneSubnet(each.gid.gid, first.gid.gid));
  });
  if (usable.size() > 1) {
    Append(reason, "; ", Cat("the host's processes take ", usable.size(), " ports in turn"));
  }
  Choice choice = usable[static_cast<size_t>(locality.index) % usable.size()];
  choice.reason = reason.empty() ? "the first usable port" : reason;
  return choice;
}

// `gid` is the port's entry that would be used, if it has one.
std::string WhyNot(const PortInfo& port, const GidEntry* gid, const Wanted& wanted) {
  if (!port.fault.empty()) return port.fault;
  if (port.state != kActive) return "is " + port.state;
  if (gid == nullptr) return WhyNoGid(port, wanted);
  return FindPartition(port, wanted.partition_key) ? "" : WhyNoPartition(port, wanted);
}

}  // namespace

std::string GidText(const Gid& gid) {
  char text[INET6_ADDRSTRLEN];
  return inet_ntop(AF_INET6, gid.data(), text, sizeof(text));
}

bool InOneSubnet(const Gid& a, const Gid& b) {
  return std::ranges::equal(std::span(a).first<8>(), std::span(b).first<8>());
}

std::string PartitionText(uint16_t key) {
  return Cat("0x", std::hex, std::setfill('0'), std::setw(4), key);
}

std::string Choice::name() const { return Cat(port.device, ":", port.port, ":", gid.index); }

std::string WhyUnusable(const PortInfo& port, const std::string& address) {
  return WhyNot(port, BestGid(port, GidOf(address)), {});
}

Choice Choose(const std::vector<PortInfo>& ports, const Options& options,
              const Locality& locality) {
  const std::string& text = options.device;
  Wanted wanted = ParseWanted(text);
  wanted.partition_key = options.partition_key;
  std::vector<Choice> usable;
  std::string all, skipped;
  for (const PortInfo& port : ports) {
    const std::string name = Cat(port.device, ":", port.port);
    Append(all, ", ", name);
    if (!wanted.device.empty() && wanted.device != port.device) continue;
    if (wanted.port.value_or(port.port) != port.port) continue;
    const GidEntry* gid =
        wanted.gid ? FindGid(port, *wanted.gid) : BestGid(port, GidOf(locality.address));
    const std::string why_not = WhyNot(port, gid, wanted);
    if (why_not.empty()) {
      usable.push_back({port, *gid, *FindPartition(port, wanted.partition_key)});
    } else {
      Append(skipped, "; ", name + " " + why_not);
    }
  }
  if (!usable.empty()) {
    Choice choice = Prefer(std::move(usable), locality);
    if (!text.empty()) choice.reason = "WEFT_RDMA_DEVICE";
    choice.skipped = skipped;
    return choice;
  }
  if (skipped.empty()) {
    throw RdmaUnavailable("WEFT_RDMA_DEVICE is '", text, "', but this host has only ", all, ".");
  }
  throw RdmaUnavailable("no active, usable RDMA port: ", skipped,
                        ". `pjrt_inspect host` shows each port.");
}

}  // namespace weft::rdma
