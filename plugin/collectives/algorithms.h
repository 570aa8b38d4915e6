// The collectives, a file each. None counts on a link's buffering: every send is matched by a
// receive that doesn't wait for that send to finish.
#pragma once

#include <span>

#include "collectives/engine.h"
#include "collectives/operation.h"

namespace weft {

// A pipelined algorithm moves a piece of this size through each link at a time. It bounds scratch
// memory, and keeps data in the cache between arriving and being passed on.
inline constexpr size_t kChunk = 256 << 10;

// Up to this size per device, the number of steps matters more than the number of bytes.
inline constexpr size_t kSmall = 32 << 10;

// Whether small data can go straight to each device, in one step, without taking many links.
inline bool IsFew(const Group& group) { return group.size() <= 4 && !group.has_two_levels(); }

// Links fall idle whenever a device waits for all its transfers, so between hosts it does that only
// once for each wave of this size.
inline constexpr size_t kWave = 4 << 20;

inline constexpr size_t kMostScratch = 16 << 20;

// Checks the sizes, and runs the algorithm for the operation's kind.
void RunAlgorithm(Engine& engine, const Operation& operation, std::span<const Bytes> inputs,
                  std::span<const MutableBytes> outputs);

void AllReduce(Engine& engine, const Group& group, Kernel kernel, Bytes in, MutableBytes out);
void AllGather(Engine& engine, const Group& group, Bytes in, MutableBytes out);
void ReduceScatter(Engine& engine, const Group& group, Kernel kernel, Bytes in, MutableBytes out);
void AllToAll(Engine& engine, const Group& group, Bytes in, MutableBytes out);
void Permute(Engine& engine, int source, int target, Bytes in, MutableBytes out);
// From the program's first device, whose `data` is the input.
void Broadcast(Engine& engine, const Group& group, MutableBytes data);
// `inputs` are XLA's six operands, with offsets and sizes as int64.
void RaggedAllToAll(Engine& engine, const Group& group, size_t row_bytes,
                    std::span<const Bytes> inputs, MutableBytes out);

// The `index`th of `count` equal shares.
template <typename Span>
Span Share(Span whole, int index, int count) {
  const size_t size = whole.size() / count;
  return whole.subspan(index * size, size);
}

// Calls body(offset, size) for pieces of at most `step` bytes that cover `total`; once if that is
// 0.
template <typename Body>
void ForEachPiece(size_t total, size_t step, Body body) {
  size_t offset = 0;
  do {
    body(offset, std::min(step, total - offset));
  } while ((offset += step) < total);
}

// Takes each piece through the phases, of which each posts its transfers: phase(offset, size).
// While one piece is in one phase, the next is in the phase before. So the links between islands
// and those inside them work at the same time.
template <typename... Phases>
void InWaves(Engine& engine, size_t total, size_t step, Phases... phases) {
  const int64_t pieces = std::max<int64_t>((total + step - 1) / step, 1);
  for (int64_t wave = 0; wave < pieces + int64_t{sizeof...(phases)} - 1; ++wave) {
    auto run = [&, piece = wave](auto& phase) mutable {
      if (piece >= 0 && piece < pieces) phase(piece * step, std::min(step, total - piece * step));
      --piece;
    };
    (run(phases), ...);
    engine.Complete();
  }
}

// How much of each device's share goes in one wave.
inline size_t ShareOfWave(const Group& group) {
  const size_t share = kWave / group.size() / kLargestElement * kLargestElement;
  return group.spans_hosts ? share : std::min(share, kChunk);
}

template <typename... Transfers>
void Exchange(Engine& engine, const Transfers&... transfers) {
  (engine.Post(transfers), ...);
  engine.Complete();
}

}  // namespace weft
