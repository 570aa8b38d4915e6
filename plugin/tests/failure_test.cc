#include <future>

#include "tests/reference.h"

namespace weft::test {
namespace {

void Sum(Cluster& cluster, Engine& engine, const std::vector<int>& devices, size_t size = 8) {
  Buffer out(size);
  RunOne(
      engine,
      MakeOperation(cluster.NodeOf(engine.device()), OpKind::kAllReduce, devices, engine.device()),
      Noise(0, size), out);
}

TEST_SUITE_BEGIN("network");

TEST_CASE("a launch that fails in the middle of a frame doesn't harm the next") {
  for (const Layout& layout : {Hosts(2), Layout{{1, 1}}, Layout{{2}}}) {
    Cluster cluster(layout);
    CheckCollective(cluster, OpKind::kAllReduce, {0, 1}, 8);
    for (const int failing : {0, 1}) {
      // More than any link holds, so the other device is stuck in a frame when the news comes.
      const Engine& other = cluster.NodeOf(1 - failing).engine(1 - failing);
      const auto errors = cluster.Launch({0, 1}, [&](Engine& engine) {
        if (engine.device() != failing) return Sum(cluster, engine, {0, 1}, 16 << 20);
        const DeadlineCheck check_deadline = GiveUpAfter(30s);
        for (; !other.Status().current; check_deadline()) {
          std::this_thread::sleep_for(5ms);
        }
        throw Error(Code::kInternal, "a callback raised");
      });
      CHECK_MENTIONS(errors[1 - failing], "all-reduce in test failed: the launch failed on ");
      CHECK_MENTIONS(errors[1 - failing], cluster.topology().DescribeDevice(failing));
      CHECK_MENTIONS(errors[1 - failing], "a callback raised");
      CheckCollective(cluster, OpKind::kAllReduce, {0, 1}, 300'000);
    }
  }
}

TEST_CASE("launches that fail at different points leave no stale message") {
  Cluster cluster({{1}, {1}, {2}});
  const std::vector<int> all = cluster.devices();
  for (int round = 0; round < 12; ++round) {
    const auto errors = cluster.Launch(all, [&](Engine& engine) {
      for (int step = 0; step < 3; ++step) {
        if (engine.device() == round % 4 && step == round % 3) throw Error(Code::kInternal, "oops");
        Sum(cluster, engine, all, round % 2 ? 8 : 100'000);
      }
    });
    for (const std::string& error : errors) CHECK_MENTIONS(error, "oops");
    if (round % 3 != 0) CheckCollective(cluster, OpKind::kAllToAll, all, 1000);
  }
}

TEST_CASE("a launch that fails on one process after its last collective is never paired again") {
  Cluster cluster(Hosts(2));
  DeviceLaunch late(cluster.shared_node(1), MakeClique({0, 1}), 1, 1);
  std::jthread other([&] { Sum(cluster, late.engine(), {0, 1}); });
  CheckNoErrors(cluster.OnEach({0}, [&](Engine& engine) {
    cluster.InLaunch(engine, {0, 1}, 1, [&] { Sum(cluster, engine, {0, 1}); });
  }));
  other.join();
  late.End(Error(Code::kInternal, "out of memory"));
  for (const std::string& error :
       cluster.Launch({0, 1}, [&](Engine& engine) { Sum(cluster, engine, {0, 1}); })) {
    CHECK_MENTIONS(error, "failed on " + cluster.topology().DescribeProcess(1) + " after it had");
  }
}

TEST_CASE("devices of one process go on after a launch fails on only one of them") {
  Cluster cluster(Layout{{2}});
  const auto errors = cluster.Launch({0, 1}, [&](Engine& engine) {
    if (engine.device() == 0) return;
    throw Error(Code::kInternal, "out of memory");
  });
  CHECK((errors[0].empty() && !errors[1].empty()));
  CheckCollective(cluster, OpKind::kAllReduce, {0, 1}, 8);
}

TEST_CASE("a mismatch is an error that shows both sides") {
  const std::function<void(Operation&, size_t&, uint64_t&)> changes[] = {
      [](Operation& op, size_t&, uint64_t&) { op.reducer = Reducer::kMax; },
      [](Operation& op, size_t&, uint64_t&) { op.dtype = DType::kF32; },
      [](Operation& op, size_t&, uint64_t&) { op.kind = OpKind::kAllToAll; },
      [](Operation& op, size_t&, uint64_t&) { op.index = 1; },
      [](Operation&, size_t& size, uint64_t&) { size = 16; },
      [](Operation&, size_t&, uint64_t& program) { program = 2; }};
  for (const auto& change : changes) {
    Cluster cluster(Hosts(2));
    for (const std::string& error : cluster.OnEach({0, 1}, [&](Engine& engine) {
           const int self = engine.device();
           Operation operation =
               MakeOperation(cluster.node(self), OpKind::kAllReduce, {0, 1}, self);
           operation.label = self == 0 ? "this" : "that";
           size_t size = 8;
           uint64_t program = 1;
           if (self == 1) change(operation, size, program);
           Buffer out(size);
           cluster.InLaunch(engine, {0, 1}, program,
                            [&] { RunOne(engine, operation, Noise(0, size), out); });
         })) {
      CHECK_MENTIONS(error, Cat(cluster.topology().DescribeProcess(0), " and ",
                                cluster.topology().DescribeProcess(1), " disagree: this ("));
      CHECK_MENTIONS(error, "against that (");
    }
  }
}

TEST_CASE("a process that leaves is named by those that wait for it") {
  Cluster cluster(Hosts(4));
  CheckCollective(cluster, OpKind::kAllReduce, cluster.devices(), 8);
  cluster.node(2).Leave(false);
  for (const std::string& error : cluster.OnEach({0, 1, 3}, [&](Engine& engine) {
         cluster.InLaunch(engine, {0, 1, 2, 3}, 1, [&] { Sum(cluster, engine, {0, 1, 2, 3}); });
       })) {
    CHECK_MENTIONS(error, cluster.topology().DescribeProcess(2) + " finished its program");
  }
  CheckCollective(cluster, OpKind::kAllReduce, {0, 1, 3}, 8);
}

TEST_CASE("what a process sent before it left still arrives") {
  Cluster cluster(Hosts(2));
  Buffer out(10'000);
  const auto permute = [&](Engine& engine) {
    const Operation operation{.kind = OpKind::kPermute,
                              .source = engine.device() == 1 ? 0 : -1,
                              .target = engine.device() == 0 ? 1 : -1};
    cluster.InLaunch(engine, {0, 1}, 1,
                     [&] { RunOne(engine, operation, Noise(engine.device(), 10'000), out); });
  };
  CheckNoErrors(cluster.OnEach({0}, permute));
  cluster.node(0).Leave(false);
  CheckNoErrors(cluster.OnEach({1}, permute));
  CHECK(Same(out, Noise(0, 10'000)));
}

TEST_SUITE_END();

TEST_CASE("a failure at any moment gives devices that share buffers an error or the right result") {
  Cluster cluster(Layout{{4}});
  const std::vector<int> three{0, 1, 2};
  constexpr size_t kSize = 3 << 16;
  Buffer sum(kSize);
  for (const int device : three) AddWords(sum, Noise(device, kSize));
  for (int round = 0; round < (kBytesAreSlow ? 6 : 60); ++round) {
    const auto errors = cluster.Launch(cluster.devices(), [&](Engine& engine) {
      const int self = engine.device();
      if (self == 3) {
        std::this_thread::sleep_for(round * 30us);
        throw Error(Code::kInternal, "oops");
      }
      for (;;) {
        // They are freed when it fails, for a sanitizer to watch.
        const Bytes own = Noise(self, kSize);
        Buffer in(own.begin(), own.end()), out(kSize);
        RunOne(engine, MakeOperation(cluster.node(0), OpKind::kAllReduce, three, self), in, out);
        if (!Same(out, sum)) throw Error(Code::kInternal, "a wrong sum");
        RunOne(engine, MakeOperation(cluster.node(0), OpKind::kPermute, three, self), in, out);
        if (!Same(out, Noise((self + 2) % 3, kSize))) throw Error(Code::kInternal, "wrong bytes");
      }
    });
    for (const std::string& error : errors) CHECK_MENTIONS(error, "oops");
  }
}

TEST_CASE("a window admits visitors only while it is open, and closes only when they have left") {
  Window window;
  std::optional<Window::Opening> opening(std::in_place, window, nullptr);
  const Window::Ticket ticket = opening->ticket();
  std::optional<Window::Visit> visit(std::in_place, std::span(&ticket, 1));
  CHECK(bool(*visit));
  auto closing = std::async(std::launch::async, [&] { opening.reset(); });
  CHECK(closing.wait_for(20ms) == std::future_status::timeout);
  visit.reset();
  closing.get();
  const Window::Opening again(window, nullptr);
  CHECK_FALSE(bool(Window::Visit({&ticket, 1})));
}

TEST_CASE("a timeout blames the device that never came, not a neighbour that waits for it") {
  Cluster cluster(Hosts(4), {.timeout = 1s});
  for (const std::string& error : cluster.OnEach({0, 1, 2}, [&](Engine& engine) {
         cluster.InLaunch(engine, {0, 1, 2, 3}, 1, [&] { Sum(cluster, engine, {0, 1, 2, 3}); });
       })) {
    CHECK_MENTIONS(error, cluster.topology().DescribeProcess(3) + " is alive");
    CHECK_MENTIONS(error, "WEFT_TIMEOUT");
  }
}

TEST_CASE("different programs are an error even when no frame shows it") {
  Cluster cluster(Hosts(2));
  for (const std::string& error : cluster.OnEach({0, 1}, [&](Engine& engine) {
         Buffer out(8);
         const Operation listen{.kind = OpKind::kPermute, .source = 1 - engine.device()};
         cluster.InLaunch(engine, {0, 1}, engine.device(),
                          [&] { RunOne(engine, listen, Noise(0, 8), out); });
       })) {
    CHECK_MENTIONS(error, "disagree");
  }
}

TEST_CASE("an operation that makes no sense is an error") {
  Cluster cluster(Hosts(1));
  Buffer out(8);
  Operation sum = MakeOperation(cluster.node(0), OpKind::kAllReduce, {0}, 0);
  const auto error_for = [&](size_t size) {
    return cluster.Launch({0},
                          [&](Engine& engine) { RunOne(engine, sum, Noise(0, size), out); })[0];
  };
  CHECK_MENTIONS(error_for(4), "wrong size");
  sum.dtype = DType::kC128;
  CHECK_MENTIONS(error_for(8), "does not divide evenly");
  sum.reducer = Reducer::kXor;
  CHECK_MENTIONS(error_for(8), "no kernel");
  CHECK_MENTIONS(ErrorOf([&] { RunOne(cluster.node(0).engine(0), sum, out, out); }),
                 "outside a launch");
  CHECK_MENTIONS(ErrorOf([&] { Group({0, 0}, 0, cluster.node(0).fabric()); }), "twice");
}

}  // namespace
}  // namespace weft::test
