#include "transport/rdma/host.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <sched.h>

#include <cstdio>
#include <fstream>
#include <memory>

#include "base/error.h"

namespace weft::rdma {
namespace {

std::string InterfaceOf(const std::string& address) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return "";
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr) continue;
    const bool is_v4 = entry->ifa_addr->sa_family == AF_INET;
    char text[NI_MAXHOST];
    if (getnameinfo(entry->ifa_addr, is_v4 ? sizeof(sockaddr_in) : sizeof(sockaddr_in6), text,
                    sizeof(text), nullptr, 0, NI_NUMERICHOST) == 0 &&
        text == address) {
      const std::string name = entry->ifa_name;
      return name.substr(0, name.find(':'));  // An alias is "ib0:1".
    }
  }
  return "";
}

}  // namespace

int NodeOfAdapter(const std::string& device, const std::filesystem::path& sysfs) {
  int node;
  return std::ifstream(sysfs / "class/infiniband" / device / "device/numa_node") >> node ? node
                                                                                         : -1;
}

std::set<int> OwnNodes(const std::filesystem::path& sysfs) {
  std::set<int> nodes;
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return nodes;
  std::error_code ignored;
  for (const auto& entry :
       std::filesystem::directory_iterator(sysfs / "devices/system/node", ignored)) {
    int node;
    if (std::sscanf(entry.path().filename().c_str(), "node%d", &node) != 1) continue;
    for (int core = 0; core < CPU_SETSIZE && !nodes.contains(node); ++core) {
      if (CPU_ISSET(core, &cores) && exists(entry.path() / Cat("cpu", core), ignored)) {
        nodes.insert(node);
      }
    }
  }
  return nodes;
}

// An IPoIB interface's hardware address is four bytes, and then its port's GID (RFC 4391).
std::optional<Guid> PortOfAddress(const std::string& address, const std::filesystem::path& sysfs) {
  const std::string interface = InterfaceOf(address);
  std::ifstream file(sysfs / "class/net" / interface / "address");
  std::vector<uint8_t> bytes;
  for (unsigned byte; file >> std::hex >> byte; file.ignore()) bytes.push_back(byte);
  if (bytes.size() != 4 + sizeof(Gid)) return std::nullopt;
  Guid guid;
  std::copy(bytes.end() - guid.size(), bytes.end(), guid.begin());
  return guid;
}

}  // namespace weft::rdma
