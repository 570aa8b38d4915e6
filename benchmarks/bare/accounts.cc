// Times the all-reduce with its accounts of waits and without, in turn, on the same link.
//
//   mpirun -n 2 accounts tcp|shm SIZE...
//
// For each size it prints a JSON object with each side's median seconds.
#include "pair.h"

namespace weft::bare {
namespace {

constexpr int kRounds = 101;

void Main(int rank, Transport transport, std::span<char*> sizes) {
  Pair pair(rank, {.forced = transport});
  const auto sum = [&](bool keeps, Bytes in, MutableBytes out) {
    pair.engine().KeepAccounts(keeps);
    pair.AllReduce(in, out);
  };
  const Side sides[] = {{"without", std::bind_front(sum, false)},
                        {"with", std::bind_front(sum, true)}};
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
