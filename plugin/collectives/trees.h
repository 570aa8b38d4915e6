// Between a team and its first device, along a binomial tree: a device's parent is its place with
// the lowest set bit cleared, so each has links to at most log2(N) others.
#pragma once

#include "collectives/algorithms.h"

namespace weft {

// The first device gets the sum in `out`, unless it is alone. The others may overwrite theirs.
void PostReduce(Engine& engine, const Team& team, Kernel kernel, Bytes in, MutableBytes out);
// Large data goes along a chain instead, so that no device sends it twice.
void PostBroadcast(Engine& engine, const Team& team, MutableBytes data);

// `all` has an equal share for each device. These bring each share from its device to the first,
// and take it back.
void Gather(Engine& engine, const Team& team, MutableBytes all);
void Scatter(Engine& engine, const Team& team, MutableBytes all);

}  // namespace weft
