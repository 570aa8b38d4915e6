#pragma once

#include <string>
#include <vector>

#include "collectives/history.h"

namespace weft::pjrt {

// A serialized XSpace, the profiler's format, with a plane for each device.
std::string EncodeXSpace(const std::vector<Record>& records);

}  // namespace weft::pjrt
