#include "runtime/background.h"
#include "tests/fake_device.h"

namespace weft::test {
namespace {

using Kind = Step::Kind;

Step StageStep(int index, int from, int to) {
  return {Kind::kStage, index, {from}, {to}, {ListShape(2)}};
}

Step SumStep(int index, int from, int to, bool background = false) {
  return {Kind::kCollective, index, {from}, {to}, {ListShape(2)}, {}, {}, 0, {}, background};
}

Step ConstantStep(int to, int64_t number) {
  return {.kind = Kind::kConstant, .outputs = {to}, .shapes = {ScalarShape()}, .number = number};
}

// Sums its argument over two devices, again and again, and returns that and the counter.
ProgramSpec CountedSums(int64_t start, Step::Comparison comparison, int64_t limit, int64_t step) {
  const Step loop{.kind = Kind::kFor,
                  .inputs = {2, 1, 3},
                  .outputs = {4, 5},
                  .shapes = {ScalarShape(), ListShape(2)},
                  .blocks = {{{6, 7}, {SumStep(0, 7, 8)}, {6, 8}, {6, 7, 8}}},
                  .number = step,
                  .comparison = comparison};
  return {.devices = {0, 1},
          .plan = {{1},
                   {ConstantStep(2, start), ConstantStep(3, limit), loop},
                   {5, 4},
                   {1, 2, 3, 4, 5}},
          .num_collectives = 1,
          .outputs = {ListShape(2), ScalarShape()}};
}

TEST_CASE("a counted loop reads nothing from the device but its first operand") {
  using enum Step::Comparison;
  const struct {
    int64_t start;
    Step::Comparison comparison;
    int64_t limit, step;
    int trips, last;
  } cases[] = {{0, kLt, 5, 1, 5, 5},
               {-7, kLe, -1, 3, 3, 2},
               {4, kGt, -3, -2, 4, -4},
               {3, kLt, 3, 1, 0, 3},
               {0, kNe, 6, 2, 3, 6},
               {1, kEq, 1, 1, 1, 2},
               {INT32_MAX - 1, kGe, 0, 1, 2, INT32_MIN}};
  FakeJob job(Layout{{2}});
  for (const auto& [start, comparison, limit, step, trips, last] : cases) {
    const int before = job.DeviceOf(0).gets;
    const auto results = job.Launch(CountedSums(start, comparison, limit, step),
                                    {{job.Put(0, {1, -2})}, {job.Put(1, {1, -2})}});
    REQUIRE(job.ClientOf(0).Drain(60s));
    CHECK_EQ(job.DeviceOf(0).gets - before, trips == 0 ? 0 : 2);
    for (const auto& own : results) {
      CHECK(job.Get(own[0]) == Numbers{1 << trips, -(2 << trips)});
      CHECK(job.Get(own[1]) == Numbers{last});
    }
  }
}

TEST_CASE("a loop and a branch go by what the device says") {
  const StageSpec below_50{[](auto in) { return std::vector<Numbers>{{(*in[0])[0] < 50}}; },
                           {ScalarShape()}};
  const Step test{Kind::kStage, 0, {3}, {4}, {ScalarShape()}};
  const Step loop{Kind::kWhile,
                  0,
                  {1},
                  {7},
                  {ListShape(2)},
                  {{{3}, {test}, {4}, {3, 4}}, {{5}, {SumStep(0, 5, 6)}, {6}, {5, 6}}}};
  const Step branch{Kind::kCase,
                    0,
                    {2},
                    {9},
                    {ListShape(2)},
                    {{{}, {}, {7}}, {{}, {StageStep(1, 7, 8)}, {8}, {8}}}};
  const ProgramSpec spec{{0, 1},
                         {{1, 2}, {loop, branch}, {9}, {1, 2, 7, 9}},
                         {below_50, Add(1, ListShape(2))},
                         1,
                         {ListShape(2)}};
  FakeJob job(Hosts(2));
  for (const int choice : {0, 1, 7, -1}) {
    std::vector<BufferPtr> results;
    for (const int device : {0, 1}) {
      results.push_back(job.LaunchOne(
          spec, {job.Put(device, {3, 1}), job.Put(device, {choice}, ScalarShape())})[0]);
    }
    const int more = choice != 0;
    for (const auto& each : results) CHECK(job.Get(each) == Numbers{96 + more, 32 + more});
  }
}

TEST_CASE("a round's copies and the stage beside it are under way before a peer comes") {
  const Step wait{.kind = Kind::kWait, .inputs = {6}, .outputs = {4}};
  const ProgramSpec spec{
      {0, 1},
      {{1, 2},
       {SumStep(0, 1, 6, true), SumStep(1, 2, 5, true), StageStep(0, 1, 3), wait},
       {3, 4, 5},
       {1, 2, 3, 4, 5, 6}},
      {Add(10, ListShape(2))},
      2,
      {ListShape(2), ListShape(2), ListShape(2)}};
  FakeJob job(Hosts(2));
  const auto early = job.LaunchOne(spec, {job.Put(0, {1, 2}), job.Put(0, {3, 4})});
  Eventually([&] { return job.DeviceOf(0).gets == 2 && job.DeviceOf(0).runs == 1; });
  job.LaunchOne(spec, {job.Put(1, {10, 20}), job.Put(1, {30, 40})});
  CHECK(job.Get(early[0]) == Numbers{11, 12});
  CHECK(job.Get(early[1]) == Numbers{11, 22});
  CHECK(job.Get(early[2]) == Numbers{33, 44});
}

TEST_CASE("a stage that fails beside a collective fails the launch everywhere") {
  const StageSpec check{[](auto in) {
                          if ((*in[0])[0] < 0) throw Error(Code::kInternal, "negative");
                          return std::vector<Numbers>{*in[0]};
                        },
                        {ListShape(2)}};
  const ProgramSpec spec{{0, 1},
                         {{1},
                          {SumStep(0, 1, 2, true), StageStep(0, 1, 3), SumStep(1, 3, 4, true)},
                          {2, 4},
                          {1, 2, 3, 4}},
                         {check},
                         2,
                         {ListShape(2), ListShape(2)}};
  FakeJob job(Hosts(2));
  for (const int second : {-1, 1}) {
    for (const BufferPtr& result : {job.LaunchOne(spec, {job.Put(0, {1, 1})})[1],
                                    job.LaunchOne(spec, {job.Put(1, {second, 1})})[1]}) {
      if (second < 0) {
        CHECK_MENTIONS(ErrorOf([&] { job.Get(result); }), "negative");
      } else {
        CHECK(job.Get(result) == Numbers{2, 2});
      }
    }
  }
}

TEST_CASE("a stage overwrites a copy of an array that is shared") {
  Step bump = StageStep(0, 1, 2);
  bump.overwritten = {0};
  bump.taken = {1};
  const ProgramSpec spec{{0},
                         {{1}, {bump}, {2, 2}, {1, 2}},
                         {Add(1, ListShape(2), true)},
                         0,
                         {ListShape(2), ListShape(2)}};
  FakeJob job(Hosts(1));
  const BufferPtr argument = job.Put(0, {1, 2});
  CHECK(job.Get(job.LaunchOne(spec, {argument})[0]) == Numbers{2, 3});
  CHECK(job.Get(argument) == Numbers{1, 2});
}

TEST_CASE("background jobs keep their order, and give up on one that never comes") {
  Numbers ran;
  const auto submit = [&](Background& background, int index, int after) {
    const auto over = std::make_shared<Event>();
    background.Submit({index, after, [&ran, index] { ran.push_back(index); },
                       [over](bool, const auto& error) { over->Set(error); }});
    return over;
  };
  Background patient(60s), hasty(1ms);
  const EventPtr fourth = submit(patient, 3, 2), second = submit(patient, 1, 0);
  submit(patient, 0, Background::kNone);
  second->Await();
  patient.NoteRun(2);
  fourth->Await();
  submit(hasty, 5, 4)->Await();
  CHECK(ran == Numbers{0, 1, 3});
}

TEST_CASE("background jobs go on while the end of an earlier one computes") {
  const auto first_over = std::make_shared<Event>(), second_ran = std::make_shared<Event>();
  const auto second_over = std::make_shared<Event>();
  Background background(60s);
  const auto resume = [&, second_ran, first_over, second_over](bool, const auto&) {
    background.Submit({1, 0, [second_ran] { second_ran->Set(); },
                       [second_over](bool, const auto& error) { second_over->Set(error); }, true});
    Eventually([&] { return second_ran->ready(); });
    CHECK_FALSE(second_over->ready());
    first_over->Set();
  };
  background.Submit({0, Background::kNone, [] {}, resume, true});
  second_over->Await();
  CHECK(first_over->ready());
}

TEST_CASE("each result of a plan can be donated alone") {
  const ProgramSpec twins{{0}, {{1}, {}, {1, 1}, {1}}, {}, 0, {ListShape(2), ListShape(2)}};
  ProgramSpec bump = OneStage({0}, Add(1, ListShape(2), true));
  bump.donated = {0};
  FakeJob job(Hosts(1));
  const BufferPtr argument = job.Put(0, {1, 2});
  const auto results = job.LaunchOne(twins, {argument});
  for (const auto& each : results) CHECK(job.Get(job.LaunchOne(bump, {each})[0]) == Numbers{2, 3});
  CHECK(job.Get(argument) == Numbers{1, 2});
}

TEST_CASE("a donation spares an argument that a waiting plan has yet to read") {
  const ProgramSpec late{{0, 1},
                         {{1, 2}, {SumStep(0, 1, 3), StageStep(0, 2, 4)}, {4}, {1, 2, 3, 4}},
                         {Add(0, ListShape(2))},
                         1,
                         {ListShape(2)}};
  ProgramSpec bump = OneStage({0}, Add(1, ListShape(2), true));
  bump.donated = {0};
  FakeJob job(Hosts(2));
  const BufferPtr shared = job.Put(0, {1, 2});
  const BufferPtr read = job.LaunchOne(late, {job.Put(0, {0, 0}), shared})[0];
  Eventually([&] { return job.DeviceOf(0).gets == 1; });
  CHECK(job.Get(job.LaunchOne(bump, {shared})[0]) == Numbers{2, 3});
  job.LaunchOne(late, {job.Put(1, {0, 0}), job.Put(1, {0, 0})});
  CHECK(job.Get(read) == Numbers{1, 2});
}

TEST_CASE("a callback that fails after the last collective fails the launch everywhere") {
  const HostCallback check = [](auto arguments, auto) {
    if (*reinterpret_cast<int32_t*>(arguments[0].memory.get()) < 0)
      throw Error(Code::kInternal, "negative");
  };
  const ProgramSpec spec{.devices = {0, 1},
                         .plan = {{1}, {SumStep(0, 1, 2), {Kind::kCallback, 0, {1}}}, {2}, {1, 2}},
                         .num_collectives = 1,
                         .outputs = {ListShape(2)},
                         .callbacks = {check}};
  FakeJob job(Hosts(2));
  for (const int second : {-1, 1}) {
    for (const BufferPtr& result : {job.LaunchOne(spec, {job.Put(0, {1, 1})})[0],
                                    job.LaunchOne(spec, {job.Put(1, {second, 1})})[0]}) {
      if (second < 0) {
        CHECK_MENTIONS(ErrorOf([&] { job.Get(result); }), "negative");
      } else {
        CHECK(job.Get(result) == Numbers{2, 2});
      }
    }
  }
}

}  // namespace
}  // namespace weft::test
