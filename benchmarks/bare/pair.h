// What the bare benchmarks share: two processes that mpirun started, and a way to time them.
#pragma once

#define OMPI_SKIP_MPICXX
#include <mpi.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <functional>

#include "job/node.h"
#include "transport/socket.h"

namespace weft::bare {

inline constexpr char kAddress[] = "127.0.0.1";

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
    sum_.group = std::make_shared<Group>(clique_.devices, rank, node_->fabric());
    (engine_ = &node_->engine(rank))->BeginLaunch(clique_, {});
  }

  ~Pair() {
    engine_->EndLaunch();
    node_->Leave(true);
    node_->membership().WaitForEnding(10s);
  }

  Engine& engine() { return *engine_; }
  void AllReduce(Bytes in, MutableBytes out) { engine_->Run(sum_, {&in, 1}, {&out, 1}); }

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
  Operation sum_{OpKind::kAllReduce, Reducer::kSum, DType::kF32, 0, "all-reduce"};
  Engine* engine_;
};

struct Side {
  const char* name;
  std::function<void(Bytes in, MutableBytes out)> step;
  bool sums = true;  // Otherwise it only moves the bytes.
};

// As XLA's buffers are.
inline std::span<float> Aligned(std::vector<float>& memory, size_t size) {
  constexpr size_t kLine = 64;
  memory.resize((size + kLine) / sizeof(float));
  const size_t skip = -reinterpret_cast<uintptr_t>(memory.data()) % kLine;
  return std::span(memory).subspan(skip / sizeof(float), size / sizeof(float));
}

// Seconds for a step, on the slower process.
inline double Measure(const Side& side, Bytes in, MutableBytes out, int steps) {
  side.step(in, out);
  MPI_Barrier(MPI_COMM_WORLD);
  const Time start = Clock::now();
  for (int i = 0; i < steps; ++i) side.step(in, out);
  double seconds = std::chrono::duration<double>(Clock::now() - start).count() / steps;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

// Times the sides in turn, and prints a JSON object with each one's median seconds. A round lasts
// about 20 ms on the first side.
inline void Compare(int rank, std::span<const Side> sides, size_t size, int rounds) {
  std::vector<float> memory[2];
  const std::span operand = Aligned(memory[0], size), result = Aligned(memory[1], size);
  std::ranges::fill(operand, rank + 1);
  const Bytes in = std::as_bytes(operand);
  const MutableBytes out = std::as_writable_bytes(result);
  const int steps = std::max<int>(0.02 / Measure(sides[0], in, out, 10), 3);
  std::vector<std::vector<double>> times(sides.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < sides.size(); ++i) {
      std::ranges::fill(result, 0);
      times[i].push_back(Measure(sides[i], in, out, steps));
      if (sides[i].sums && std::ranges::count(result, 3) != std::ssize(result)) {
        throw Error(Code::kDataLoss, sides[i].name, " got a wrong sum");
      }
    }
  }
  if (rank != 0) return;
  for (size_t i = 0; i < sides.size(); ++i) {
    std::ranges::sort(times[i]);
    std::printf("%s\"%s\": %g", i == 0 ? "{" : ", ", sides[i].name, times[i][rounds / 2]);
  }
  std::puts("}");
}

}  // namespace weft::bare
