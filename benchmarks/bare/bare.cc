// Times a collective of weft's, MPI's, and for an all-reduce the limit of the medium, in turn, in
// the same two processes.
//
//   mpirun -n 2 bare tcp|shm KIND SIZE...
//
// KIND is XLA's name. For each size it prints a JSON object with each side's seconds in each round.
#include "compare.h"
#include "pair.h"

namespace weft::bare {
namespace {

constexpr int kRounds = 11;

OpKind KindNamed(std::string_view name) {
  for (const OpKind kind : {OpKind::kAllReduce, OpKind::kAllGather, OpKind::kReduceScatter,
                            OpKind::kAllToAll, OpKind::kPermute}) {
    if (name == Name(kind)) return kind;
  }
  throw Error(Code::kInvalidArgument, "there is no benchmark of ", name);
}

int ByMpi(OpKind kind, int peer, Bytes in, MutableBytes out) {
  const int count = in.size() / sizeof(float), half = count / 2;
  const MPI_Comm all = MPI_COMM_WORLD;
  switch (kind) {
    case OpKind::kAllReduce:
      return MPI_Allreduce(in.data(), out.data(), count, MPI_FLOAT, MPI_SUM, all);
    case OpKind::kAllGather:
      return MPI_Allgather(in.data(), count, MPI_FLOAT, out.data(), count, MPI_FLOAT, all);
    case OpKind::kReduceScatter:
      return MPI_Reduce_scatter_block(in.data(), out.data(), half, MPI_FLOAT, MPI_SUM, all);
    case OpKind::kAllToAll:
      return MPI_Alltoall(in.data(), half, MPI_FLOAT, out.data(), half, MPI_FLOAT, all);
    default:
      return MPI_Sendrecv(in.data(), count, MPI_FLOAT, peer, 0, out.data(), count, MPI_FLOAT, peer,
                          0, all, MPI_STATUS_IGNORE);
  }
}

}  // namespace

void Main(int rank, std::span<char*> arguments) {
  const Transport transport = TransportNamed(arguments[0]);
  const OpKind kind = KindNamed(arguments[1]);
  Pair pair(rank, {.forced = transport});
  pair.Choose(kind);
  const Fd raw = ConnectRaw(rank);
  const auto limit = [&](Bytes in, MutableBytes out) {
    if (transport == Transport::kTcp) return Swap(raw, in, out);
    std::memcpy(out.data(), in.data(), in.size());
  };
  std::vector<Side> sides{{"MPI", std::bind_front(ByMpi, kind, 1 - rank)},
                          {"weft", std::bind_front(&Pair::Run, &pair)}};
  if (kind == OpKind::kAllReduce) sides.push_back({"limit", limit, false});
  for (const char* size : arguments.subspan(2))
    Compare(rank, sides, {kind, std::stoul(size)}, kRounds);
}

}  // namespace weft::bare
