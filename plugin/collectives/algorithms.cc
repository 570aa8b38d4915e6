#include "collectives/algorithms.h"

namespace weft {
namespace {

void Require(bool condition, const char* what) {
  if (!condition) throw Error(Code::kInvalidArgument, what);
}

// Small operands are packed together, so that they share their messages.
void AllReduceMany(Engine& engine, const Group& group, Kernel kernel, std::span<const Bytes> inputs,
                   std::span<const MutableBytes> outputs) {
  for (size_t first = 0, last; first < inputs.size(); first = last) {
    size_t total = inputs[first].size();
    for (last = first + 1; last < inputs.size() && total + inputs[last].size() <= kChunk; ++last) {
      total += inputs[last].size();
    }
    if (last == first + 1) {
      AllReduce(engine, group, kernel, inputs[first], outputs[first]);
      continue;
    }
    const MutableBytes packed = engine.Scratch(total);
    for (size_t i = first, at = 0; i < last; at += inputs[i++].size()) {
      Copy(inputs[i], packed.subspan(at));
    }
    AllReduce(engine, group, kernel, packed, packed);
    for (size_t i = first, at = 0; i < last; at += inputs[i++].size()) {
      Copy(packed.subspan(at, inputs[i].size()), outputs[i]);
    }
  }
}

void CheckSizes(const Operation& operation, Kernel kernel, Bytes in, MutableBytes out) {
  const size_t count = operation.group ? operation.group->ordered.size() : 1;
  const size_t times_in = operation.kind == OpKind::kAllGather ? count : 1;
  const size_t times_out = operation.kind == OpKind::kReduceScatter ? count : 1;
  Require(in.size() * times_in == out.size() * times_out, "its result has the wrong size");
  const size_t unit = operation.kind == OpKind::kAllToAll ? count : kernel.element_size;
  Require(out.size() % unit == 0, "its operand does not divide evenly");
}

}  // namespace

void RunAlgorithm(Engine& engine, const Operation& operation, std::span<const Bytes> inputs,
                  std::span<const MutableBytes> outputs) {
  const OpKind kind = operation.kind;
  const Group* group = operation.group.get();
  Require(group != nullptr || kind == OpKind::kPermute || kind == OpKind::kBroadcast,
          "this device is in none of its groups");
  if (kind == OpKind::kBarrier) {
    return AllReduce(engine, *group, FindKernel(Reducer::kOr, DType::kU8), {}, {});
  }
  if (kind == OpKind::kRaggedAllToAll) {
    Require(inputs.size() == 6 && outputs.size() == 1, "it needs six operands and one result");
    return RaggedAllToAll(engine, *group, operation.row_bytes, inputs, outputs[0]);
  }
  Kernel kernel;
  if (kind == OpKind::kAllReduce || kind == OpKind::kReduceScatter) {
    kernel = FindKernel(operation.reducer, operation.dtype);
    Require(kernel.apply != nullptr, "there is no kernel for its reducer and element type");
  }
  Require(inputs.size() == outputs.size(), "it needs as many results as operands");
  for (size_t i = 0; i < inputs.size(); ++i) CheckSizes(operation, kernel, inputs[i], outputs[i]);
  if (kind == OpKind::kAllReduce) return AllReduceMany(engine, *group, kernel, inputs, outputs);

  for (size_t i = 0; i < inputs.size(); ++i) {
    const Bytes in = inputs[i];
    const MutableBytes out = outputs[i];
    if (kind == OpKind::kAllGather) {
      AllGather(engine, *group, in, out);
    } else if (kind == OpKind::kReduceScatter) {
      ReduceScatter(engine, *group, kernel, in, out);
    } else if (kind == OpKind::kAllToAll) {
      AllToAll(engine, *group, in, out);
    } else if (kind == OpKind::kPermute) {
      Permute(engine, operation.source, operation.target, in, out);
    } else if (group == nullptr) {
      std::ranges::fill(out, std::byte{0});
    } else {
      if (group->ordered.me == 0) Copy(in, out);
      Broadcast(engine, *group, out);
    }
  }
}

}  // namespace weft
