// Finds deadlocks, and puts the causes of failures into words.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "job/notice.h"
#include "transport/link.h"
#include "transport/topology.h"

namespace weft {

// The stalled devices of the processes that still send heartbeats, by device.
using Stalls = std::map<int, const Stall*>;

// The cause, if these devices can never go on because they run different programs, or the same ones
// in a different order. No frame shows that when each is listening to a peer that talks to another.
std::optional<std::string> FindDeadlock(const Stalls& stalls, const Topology& topology);

// "process 0 (...) and process 1 (...) disagree: X against Y. ..."
std::string DescribeDisagreement(const Topology& topology, int first, const Tag& first_tag,
                                 const std::string& first_label, int second, const Tag& second_tag,
                                 const std::string& second_label);

// Whether `error` says that the network failed a connection, and the peer did nothing wrong.
bool IsNetworksFault(const LinkError& error);
// Whether it did so by changing bytes, in either direction.
bool IsDamage(const LinkError& error);

// The cause of a failure when a connection with a process has ended, as `error` says.
std::string DescribeLoss(const Topology& topology, int process, const LinkError& error);
// The same for the link between a device of this process and `peer`.
std::string DescribeLoss(const Topology& topology, int device, int peer, const LinkError& error);

// The cause of a failure when a process sends no heartbeats.
std::string DescribeSilence(const Topology& topology, int process);

}  // namespace weft
