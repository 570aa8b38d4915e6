// What the bare benchmarks share: a job of two processes that mpirun started.
#pragma once

#define MPICH_SKIP_MPICXX
#define OMPI_SKIP_MPICXX
#include <mpi.h>
#include <sys/socket.h>
#include <unistd.h>

#include "job/node.h"
#include "transport/socket.h"

namespace weft::bare {

inline constexpr char kAddress[] = "127.0.0.1";

// Each program has its own. `arguments` begin after the program's name.
void Main(int rank, std::span<char*> arguments);

inline Transport TransportNamed(std::string_view name) {
  return name == "tcp" ? Transport::kTcp : Transport::kShm;
}

inline int Theirs(int mine, int rank) {
  int both[2];
  MPI_Allgather(&mine, 1, MPI_INT, both, 1, MPI_INT, MPI_COMM_WORLD);
  return both[1 - rank];
}

inline Fd ConnectRaw(int rank) {
  const Fd listener = ListenTcp(kAddress, 0, 0);
  const int port = Theirs(LocalPort(listener), rank);
  Fd socket;
  if (rank == 1) socket = ConnectTcp(kAddress, port, GiveUpAfter(10s));
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) socket = Fd(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK), "a socket");
  TuneTcp(socket);
  return socket;
}

// The bytes of an all-reduce, with no framing and no arithmetic.
inline void Swap(const Fd& socket, Bytes out, MutableBytes in) {
  while (!out.empty() || !in.empty()) {
    const Bytes piece = out.first(std::min(out.size(), kMaxFramePayload));
    out = out.subspan(SendSome(socket, {&piece, 1}));
    in = in.subspan(ReceiveSome(socket, in));
  }
}

// A job of the two processes, inside one launch.
class Pair {
 public:
  Pair(int rank, const Fabric::Options& options) : node_(Join(rank, options)) {
    operation_.group = std::make_shared<Group>(clique_.devices, rank, node_->fabric());
    operation_.source = operation_.target = 1 - rank;
    (engine_ = &node_->engine(rank))->BeginLaunch(clique_, {});
  }

  ~Pair() {
    engine_->EndLaunch();
    node_->Leave(true);
    node_->membership().WaitForEnding(10s);
  }

  Engine& engine() { return *engine_; }
  // It is an all-reduce until this is called.
  void Choose(OpKind kind) { operation_.label = Name(operation_.kind = kind); }
  void Run(Bytes in, MutableBytes out) { engine_->Run(operation_, {&in, 1}, {&out, 1}); }

 private:
  static std::unique_ptr<Node> Join(int rank, const Fabric::Options& options) {
    static int count = 0;
    const auto name = [job = count++](int pid) { return Cat("weft-bare-", pid, "-", job); };
    auto listener = std::make_unique<Listener>(kAddress, 0, 0, name(getpid()));
    std::vector<Process> processes(2);
    processes[rank] = {"own", kAddress, listener->port(), name(getpid())};
    processes[1 - rank] = {"other", kAddress, Theirs(listener->port(), rank),
                           name(Theirs(getpid(), rank))};
    return std::make_unique<Node>(Topology(processes, rank), std::move(listener), options, 60s);
  }

  const std::unique_ptr<Node> node_;
  const Clique clique_{{0, 1}, 1};
  Operation operation_{OpKind::kAllReduce, Reducer::kSum, DType::kF32, 0, "all-reduce"};
  Engine* engine_;
};

}  // namespace weft::bare
