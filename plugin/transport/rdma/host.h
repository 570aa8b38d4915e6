// Where adapters and this process are in their host, as sysfs tells. No verbs call gives these.
#pragma once

#include <filesystem>

#include "transport/rdma/choice.h"

namespace weft::rdma {

// An adapter's NUMA node, or -1.
int NodeOfAdapter(const std::string& device, const std::filesystem::path& sysfs = "/sys");

// The NUMA nodes of the cores that this process may run on.
std::set<int> OwnNodes(const std::filesystem::path& sysfs = "/sys");

// The GUID of the InfiniBand port whose IPoIB interface has that IP address, if any does.
std::optional<Guid> PortOfAddress(const std::string& address,
                                  const std::filesystem::path& sysfs = "/sys");

}  // namespace weft::rdma
