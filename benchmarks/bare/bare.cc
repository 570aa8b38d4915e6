// Times weft's all-reduce, MPI's, and the limit of the medium, in turn, in the same two processes.
//
//   mpirun -n 2 bare tcp|shm SIZE...
//
// For each size it prints a JSON object with each side's median seconds.
#include "pair.h"

namespace weft::bare {
namespace {

constexpr int kRounds = 15;

void Main(int rank, Transport transport, std::span<char*> sizes) {
  Pair pair(rank, {.forced = transport});
  const Fd raw = ConnectRaw(rank);
  const auto by_mpi = [](Bytes in, MutableBytes out) {
    MPI_Allreduce(in.data(), out.data(), in.size() / sizeof(float), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  };
  const auto limit = [&](Bytes in, MutableBytes out) {
    if (transport == Transport::kTcp) return Swap(raw, in, out);
    std::memcpy(out.data(), in.data(), in.size());
  };
  const Side sides[] = {{"Open MPI", by_mpi},
                        {"weft", std::bind_front(&Pair::AllReduce, &pair)},
                        {"limit", limit, false}};
  for (const char* size : sizes) Compare(rank, sides, std::stoul(size), kRounds);
}

}  // namespace
}  // namespace weft::bare

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const auto transport =
      std::string(argv[1]) == "tcp" ? weft::Transport::kTcp : weft::Transport::kShm;
  weft::bare::Main(rank, transport, {argv + 2, argv + argc});
  return MPI_Finalize();
}
