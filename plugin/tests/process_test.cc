// Faults that need a real process: process 1 of a job of two is a forked child.
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <future>

#include "tests/reference.h"

namespace weft::test {
namespace {

// More than a ring holds.
constexpr size_t kLarge = kBytesAreSlow ? 400'000 : 2 << 20;

class ForkedJob {
 public:
  // The child runs `rounds` all-reduces of `size` bytes, leaves, and exits with no clean-up.
  ForkedJob(Transport transport, size_t size, int rounds) : size_(size), sum_(size) {
    for (const int device : {0, 1}) AddWords(sum_, Noise(device, size));
    int up[2], down[2];
    REQUIRE((pipe(up) == 0 && pipe(down) == 0));
    const pid_t parent = getpid();
    child_ = fork();
    REQUIRE_GE(child_, 0);
    if (child_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      _exit(!ErrorOf([&] {
               Join(transport, parent, 1, down[0], up[1]);
               for (int round = 0; round < rounds; ++round) Step();
               node_->Leave(false);
               node_->Linger(0s);
             }).empty());
    }
    for (const int fd : {up[1], down[0]}) close(fd);
    Join(transport, parent, 0, up[0], down[1]);
    for (const int fd : {up[0], down[1]}) close(fd);
  }

  ~ForkedJob() {
    if (child_ <= 0) return;
    Signal(SIGKILL);
    Reap();
  }

  const Node& node() const { return *node_; }
  void Signal(int number) const { kill(child_, number); }

  int Reap() {
    int status = -1;
    waitpid(std::exchange(child_, 0), &status, 0);
    return status;
  }

  void Step() {
    const int self = node_->topology().self();
    Engine& engine = node_->engine(self);
    Buffer out(size_);
    InLaunch(*node_, self, {0, 1}, 1, [&] {
      RunOne(engine, MakeOperation(*node_, OpKind::kAllReduce, {0, 1}, self), Noise(self, size_),
             out);
    });
    if (!Same(out, sum_)) throw Error(Code::kInternal, "wrong sum");
  }

 private:
  void Join(Transport transport, pid_t parent, int self, int from_peer, int to_peer) {
    std::vector<Process> processes(2, {"host", TestAddress()});
    for (const int i : {0, 1}) processes[i].unix_name = Cat("weft-test-", parent, "-fork-", i);
    auto listener = std::make_unique<Listener>(TestAddress(), 0, 0, processes[self].unix_name);
    processes[self].port = listener->port();
    if (write(to_peer, &processes[self].port, sizeof(int)) != sizeof(int) ||
        read(from_peer, &processes[1 - self].port, sizeof(int)) != sizeof(int)) {
      throw Error(Code::kInternal, "the other process did not start");
    }
    node_ = std::make_unique<Node>(Topology(processes, self), std::move(listener),
                                   Fabric::Options{TestSecurity(), transport, OpenTestPort()}, 60s);
  }

  size_t size_;
  Buffer sum_;
  pid_t child_;
  std::unique_ptr<Node> node_;
};

TEST_SUITE_BEGIN("network");

TEST_CASE("a killed peer is named") {
  for (const Transport transport : {Transport::kShm, Network()}) {
    for (const size_t size : {size_t{8}, kLarge}) {
      ForkedJob job(transport, size, INT_MAX);
      job.Step();
      CHECK_EQ(job.node().Status().ranks.at(0).engine.links.at(0).transport, Name(transport));
      job.Signal(SIGKILL);
      CHECK_MENTIONS(ErrorOf([&] {
                       for (;;) job.Step();
                     }),
                     job.node().topology().DescribeProcess(1) + " closed its connection");
    }
  }
}

TEST_CASE("a peer that is frozen for a while, and then exits at once, does no harm") {
  for (const Transport transport : {Transport::kShm, Network()}) {
    ForkedJob job(transport, kLarge, 3);
    job.Step();
    job.Signal(SIGSTOP);
    auto rest = std::async(std::launch::async, [&] { job.Step(), job.Step(); });
    CHECK(rest.wait_for(300ms) == std::future_status::timeout);
    job.Signal(SIGCONT);
    CHECK_NOTHROW(rest.get());
    CHECK_EQ(job.Reap(), 0);
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace weft::test
