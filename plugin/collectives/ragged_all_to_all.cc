// A ragged all-to-all. An ordinary one first tells each device where its rows go, and then they go
// straight there.
#include "collectives/algorithms.h"

namespace weft {
namespace {

int64_t At(Bytes array, size_t index) {
  int64_t value;
  std::memcpy(&value, array.data() + index * sizeof(value), sizeof(value));
  return value;
}

template <typename Span>
Span Rows(Span array, size_t row_bytes, int64_t first, int64_t count, const char* name) {
  const int64_t rows = row_bytes == 0 ? INT64_MAX : array.size() / row_bytes;
  if (count == 0) return {};
  if (first < 0 || count < 0 || first > rows || count > rows - first) {
    throw Error(Code::kInvalidArgument, "offset ", first, " and size ", count, " are outside the ",
                rows, " rows of its ", name);
  }
  return array.subspan(first * row_bytes, count * row_bytes);
}

}  // namespace

void RaggedAllToAll(Engine& engine, const Group& group, size_t row_bytes,
                    std::span<const Bytes> inputs, MutableBytes out) {
  const Team& team = group.ordered;
  const Bytes operand = inputs[0], input_offsets = inputs[2], send_sizes = inputs[3],
              output_offsets = inputs[4], receive_sizes = inputs[5];
  const size_t slices = input_offsets.size() / sizeof(int64_t);
  const size_t each = slices / team.size();
  const auto fits = [&](Bytes list) { return list.size() == each * team.size() * sizeof(int64_t); };
  if (inputs[1].size() != out.size() || !std::ranges::all_of(inputs.subspan(2), fits)) {
    throw Error(Code::kInvalidArgument, "its offsets and sizes must each have the same length, a ",
                "multiple of the ", team.size(), " devices in its group");
  }
  Copy(inputs[1], out);

  struct Place {
    int64_t offset, size;
  };
  std::vector<Place> theirs, mine(slices);
  for (size_t i = 0; i < slices; ++i) theirs.push_back({At(output_offsets, i), At(send_sizes, i)});
  AllToAll(engine, group, std::as_bytes(std::span(theirs)),
           std::as_writable_bytes(std::span(mine)));

  for (size_t i = 0; i < slices; ++i) {
    const int peer = team.devices[i / each];
    if (mine[i].size != At(receive_sizes, i)) {
      throw Error(Code::kInvalidArgument, "device ", peer, " sends ", mine[i].size, " rows, but ",
                  "recv_sizes[", i, "] on device ", engine.device(), " is ", At(receive_sizes, i));
    }
    const Bytes from = Rows(operand, row_bytes, At(input_offsets, i), theirs[i].size, "operand");
    const MutableBytes to = Rows(out, row_bytes, mine[i].offset, mine[i].size, "output");
    if (peer == engine.device()) {
      Copy(from, to);
      continue;
    }
    if (!from.empty()) engine.Post(Send(peer, from));
    if (!to.empty()) engine.Post(Receive(peer, to));
  }
  engine.Complete();
}

}  // namespace weft
