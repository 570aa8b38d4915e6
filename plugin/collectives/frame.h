// What travels on a link: frames, each a header, an optional label and a payload.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "collectives/reduce.h"

namespace weft {

enum class OpKind : uint8_t {
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kPermute,
  kBroadcast,
  kRaggedAllToAll,
  kBarrier,
};

// XLA's name for the operation.
inline const char* Name(OpKind kind) {
  constexpr const char* kNames[] = {
      "all-reduce",         "all-gather",           "reduce-scatter",    "all-to-all",
      "collective-permute", "collective-broadcast", "ragged-all-to-all", "barrier"};
  return kNames[static_cast<int>(kind)];
}

// The devices that a program runs on. Programs on other devices are counted apart, so a process
// that is not part of one need not know of it.
struct Clique {
  std::vector<int> devices;  // Sorted.
  uint64_t id;               // A cryptographic hash of them, or anything else that no other has.
};

// The `number`th launch, from 1, of a program with collectives on a clique.
struct LaunchId {
  uint64_t clique = 0;
  uint64_t number = 0;
  auto operator<=>(const LaunchId&) const = default;
};

// One collective of one launch.
struct CollectiveId {
  LaunchId launch;
  uint64_t index = 0;
  bool operator==(const CollectiveId&) const = default;
};

// The earlier launches of a clique that have failed in a process.
struct Failures {
  uint32_t count = 0;
  uint32_t latest = 0;  // The low bits of its number.
  bool operator==(const Failures&) const = default;
};

// What a frame belongs to. The receiver expects exactly its own tag.
struct Tag {
  LaunchId launch;
  uint64_t program = 0;  // The program's fingerprint.
  uint64_t bytes = 0;    // The size of the collective's operands.
  uint32_t index = 0;    // Which of the program's collectives.
  OpKind kind{};
  Reducer reducer{};
  DType dtype{};
  uint8_t unused = 0;
  Failures failures;

  CollectiveId collective() const { return {launch, index}; }
  bool operator==(const Tag&) const = default;
};

inline constexpr size_t kMaxFramePayload = 1 << 20;
inline constexpr size_t kMaxLabel = 511;

// See collectives/accounts.h.
struct Stamp {
  uint32_t ready = 0;          // On the sender's clock.
  int16_t last = 0;            // A device.
  bool is_on_arrival = false;  // It has no `ready`, but takes no time to come.
  uint8_t unused = 0;
};

struct FrameHeader {
  static constexpr uint16_t kMagic = 0x7766;

  uint16_t magic = kMagic;
  // A label says in words what the tag means. It is sent when it differs from the link's last.
  uint16_t label_size = 0;
  uint32_t payload_size = 0;
  Tag tag;
  Stamp stamp;
};
static_assert(sizeof(FrameHeader) == 64);

}  // namespace weft
