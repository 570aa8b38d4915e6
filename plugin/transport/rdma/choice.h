// Chooses a port and a GID. It makes no verbs calls, so any table of adapters can be tested.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace weft::rdma {

inline constexpr char kActive[] = "active";
inline constexpr char kEthernet[] = "Ethernet";
inline constexpr char kRoceV2[] = "RoCE v2";

// A port's address, in the form of an IPv6 one.
using Gid = std::array<uint8_t, 16>;
std::string GidText(const Gid& gid);
// On InfiniBand, a GID is its subnet's prefix and then its port's GUID.
using Guid = std::array<uint8_t, 8>;
bool InOneSubnet(const Gid& a, const Gid& b);

// The top bit of a partition key. Two ports that both lack it can't talk.
inline constexpr uint16_t kFullMember = 0x8000;
std::string PartitionText(uint16_t key);

// What the user wants of a port.
struct Options {
  std::string device;  // "name[:port[:gid]]", or empty for any.
  uint8_t traffic_class = 0;
  uint8_t service_level = 0;
  std::optional<uint16_t> partition_key;  // Unset: the first in the port's table.
};

// Where the process that wants it is.
struct Locality {
  std::string address;       // Its IP address, if it has one.
  int index = 0;             // Among the processes of its host.
  std::set<int> nodes;       // The NUMA nodes that it may run on.
  std::optional<Guid> port;  // The InfiniBand port that has its address.
};

struct GidEntry {
  int index = 0;
  std::string type;  // "IB", "RoCE v1", "RoCE v2" or "unknown".
  Gid gid{};
};

struct PortInfo {
  std::string device;
  int port = 1;
  std::string state;
  std::string link_layer;
  int mtu = 0;
  std::vector<GidEntry> gids;  // Only the entries in use.
  std::string fault;           // Why the adapter is of no use, whatever the state of its ports.
  std::vector<uint16_t> partition_keys{0xffff};
  int node = -1;  // Its NUMA node, if that is known.
};

struct Choice {
  PortInfo port;
  GidEntry gid;
  int partition_index = 0;
  std::string reason;   // Why it was preferred to any others.
  std::string skipped;  // "mlx5_0:1 is down", for each port that is of no use.

  std::string name() const;
};

// Why Choose would pass over this port, such as "is down". Empty if it wouldn't.
std::string WhyUnusable(const PortInfo& port, const std::string& address);

// Of the usable ports, those that have the process's address, or else those on its NUMA node, or
// else all. A host's processes take these in turn. Throws RdmaUnavailable.
Choice Choose(const std::vector<PortInfo>& ports, const Options& options, const Locality& locality);

}  // namespace weft::rdma
