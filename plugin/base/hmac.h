// HMAC-SHA256. Peers are admitted by it with no GIL, and in a build that has no OpenSSL.
#pragma once

#include <array>
#include <initializer_list>

#include "base/types.h"

namespace weft {

using Digest = std::array<std::byte, 32>;

// Of `parts`, one after another.
Digest Hmac(const Digest& key, std::initializer_list<Bytes> parts);

// Takes the same time wherever they differ.
bool SameDigest(const Digest& a, const Digest& b);

}  // namespace weft
