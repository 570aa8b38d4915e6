// A job that outlives its processes: losses within an epoch, and the change to the next.
#include <unistd.h>

#include <thread>

#include "job/vote.h"
#include "tests/reference.h"

namespace weft::test {
namespace {

// Three processes of one device each. The first two share a host.
class Survivors {
 public:
  Survivors() {
    for (int index = 0; index < 3; ++index) Start(index);
  }

  void Start(int index) {
    static int names = 0;
    const std::string name = Cat("weft-epochs-", getpid(), "-", names++);
    auto listener = std::make_unique<Listener>("127.0.0.1", 0, 0, name);
    processes_[index] = {"host", "127.0.0.1", listener->port(), name, index / 2};
    epochs[index] = std::make_shared<Epochs>(std::move(listener), TestSecurity());
  }

  void Begin(int self, uint32_t epoch, const std::vector<int>& members) {
    std::vector<Process> processes = processes_;
    for (int index = 0; index < 3; ++index) {
      if (std::ranges::count(members, index) == 0) processes[index].absence = "it is out";
    }
    epochs[self]->Begin(std::make_shared<Node>(Topology(processes, self, epoch), nullptr,
                                               Fabric::Options{TestSecurity(), {}, nullptr}, 60s));
    epochs[self]->current()->CallHub();
  }

  // What each got from a vote in which only the last gives true, or its error. With an `epoch`,
  // each first begins that, the last ones soonest.
  std::vector<std::string> Vote(const std::vector<int>& voters, const std::vector<int>& members,
                                uint32_t epoch = 0) {
    std::vector<std::string> results(voters.size());
    std::vector<std::jthread> threads;
    for (size_t i = 0; i < voters.size(); ++i) {
      threads.emplace_back([&, i, self = voters[i]] {
        if (epoch != 0) {
          std::this_thread::sleep_for((2 - self) * 10ms);
          Begin(self, epoch, members);
        }
        bool any = false;
        results[i] = ErrorOf([&] {
          any = weft::Vote(epochs[self], *MakeClique(members), self).Any(self == members.back());
        });
        if (any) results[i] = "yes";
      });
    }
    threads.clear();
    return results;
  }

  std::shared_ptr<Epochs> epochs[3];

 private:
  std::vector<Process> processes_{3};
};

TEST_CASE("a loss fails only the launches that include it, and a replacement starts afresh") {
  Survivors job;
  const std::vector<int> all{0, 1, 2};
  uint32_t epoch = 1;
  CHECK_EQ(job.Vote(all, all, epoch), std::vector<std::string>(3, "yes"));
  for (const int victim : all) {
    std::vector<int> others = all;
    std::erase(others, victim);
    std::jthread news([&] {
      std::this_thread::sleep_for(20ms);
      for (const int each : others) job.epochs[each]->current()->membership().Lose(victim, "gone");
    });
    for (const std::string& error : job.Vote(others, all)) CHECK_MENTIONS(error, "gone");
    news.join();
    CHECK_EQ(job.Vote(others, others), std::vector<std::string>(2, "yes"));

    CHECK_EQ(job.Vote(others, others, ++epoch), std::vector<std::string>(2, "yes"));
    for (const std::string& error : job.Vote(others, all)) CHECK_MENTIONS(error, "it is out");
    job.Start(victim);
    CHECK_EQ(job.Vote(all, all, ++epoch), std::vector<std::string>(3, "yes"));
  }
}

}  // namespace
}  // namespace weft::test
