// CRC32C, the checksum of iSCSI and ext4, with the processor's instructions.
#pragma once

#include <vector>

#include "base/types.h"

namespace weft {

// `earlier` is the checksum of the bytes that come before these.
uint32_t Crc32c(Bytes bytes, uint32_t earlier = 0);

// Each way to compute it that this processor has, slowest first. They work on the inverted value.
using CrcKernel = uint32_t (*)(uint32_t crc, Bytes bytes);
std::vector<CrcKernel> CrcKernels();

}  // namespace weft
