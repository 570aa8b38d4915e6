// Times the all-reduce with its accounts of waits and without, in turn, on the same link.
//
//   mpirun -n 2 accounts tcp|shm SIZE...
//
// For each size it prints a JSON object with each side's seconds in each round.
#include "compare.h"
#include "pair.h"

namespace weft::bare {
namespace {

constexpr int kRounds = 101;

}  // namespace

void Main(int rank, std::span<char*> arguments) {
  Pair pair(rank, {.forced = TransportNamed(arguments[0])});
  const auto sum = [&](bool keeps, Bytes in, MutableBytes out) {
    pair.engine().KeepAccounts(keeps);
    pair.Run(in, out);
  };
  const Side sides[] = {{"without", std::bind_front(sum, false)},
                        {"with", std::bind_front(sum, true)}};
  for (const char* size : arguments.subspan(1))
    Compare(rank, sides, {OpKind::kAllReduce, std::stoul(size)}, kRounds);
}

}  // namespace weft::bare
