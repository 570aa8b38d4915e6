#include "compare.h"

#include <cstdio>

#include "pair.h"

namespace weft::bare {
namespace {

// As XLA's buffers are.
std::span<float> Aligned(std::vector<float>& memory, size_t size) {
  constexpr size_t kLine = 64;
  memory.resize((size + kLine) / sizeof(float));
  const size_t skip = -reinterpret_cast<uintptr_t>(memory.data()) % kLine;
  return std::span(memory).subspan(skip / sizeof(float), size / sizeof(float));
}

float Operand(int rank, size_t index) { return 1 + index % 1021 + 2048 * rank; }

float Expected(OpKind kind, int rank, size_t index, size_t count) {
  if (kind == OpKind::kPermute) return Operand(1 - rank, index);
  if (kind == OpKind::kAllGather || kind == OpKind::kAllToAll) {
    const size_t half = count / 2;
    return Operand(index / half, index % half + (kind == OpKind::kAllToAll ? rank * half : 0));
  }
  if (kind == OpKind::kReduceScatter) index += rank * count;
  return Operand(0, index) + Operand(1, index);
}

// Seconds for a step, on the slower process.
double Measure(const Side& side, Bytes in, MutableBytes out, int steps) {
  side.step(in, out);
  MPI_Barrier(MPI_COMM_WORLD);
  const Time start = Clock::now();
  for (int i = 0; i < steps; ++i) side.step(in, out);
  double seconds = std::chrono::duration<double>(Clock::now() - start).count() / steps;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

}  // namespace

void Compare(int rank, std::span<const Side> sides, Case what, int rounds) {
  const auto [kind, size] = what;
  std::vector<float> memory[2];
  const std::span operand = Aligned(memory[0], kind == OpKind::kAllGather ? size / 2 : size);
  const std::span result = Aligned(memory[1], kind == OpKind::kReduceScatter ? size / 2 : size);
  std::vector<float> expected(result.size());
  for (size_t i = 0; i < operand.size(); ++i) operand[i] = Operand(rank, i);
  for (size_t i = 0; i < result.size(); ++i) expected[i] = Expected(kind, rank, i, result.size());
  const Bytes in = std::as_bytes(operand);
  const MutableBytes out = std::as_writable_bytes(result);

  int steps = 1;
  for (const double seconds : {0.001, 0.01}) {
    steps = std::max<int>(seconds / Measure(sides[0], in, out, steps), 2);
  }
  std::vector<std::string> times(sides.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < sides.size(); ++i) {
      std::ranges::fill(out, std::byte{0});
      times[i] += Cat(round == 0 ? "" : ", ", Measure(sides[i], in, out, steps));
      if (sides[i].is_checked && std::memcmp(out.data(), expected.data(), out.size()) != 0) {
        throw Error(Code::kDataLoss, sides[i].name, " got a wrong ", Name(kind));
      }
    }
  }
  if (rank != 0) return;
  for (size_t i = 0; i < sides.size(); ++i) {
    std::printf("%s\"%s\": [%s]", i == 0 ? "{" : ", ", sides[i].name, times[i].c_str());
  }
  std::puts("}");
}

}  // namespace weft::bare
