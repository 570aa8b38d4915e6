#pragma once

#include "transport/connection.h"

namespace weft {

// A connection in the clear, whose bytes carry a CRC32C.
ConnectionPtr MakeCheckedConnection(Fd socket);

}  // namespace weft
