#include "runtime/launch.h"

#include <unordered_map>

#include "collectives/label.h"
#include "runtime/task.h"

namespace weft {
namespace {

// How far a thread may run ahead of a device, even one whose driver takes fewer launches.
constexpr size_t kLeastDepth = 28;
// Those that the driver can't take go by a queue, which is slower and may need the GIL. So a launch
// first waits for room, though only a moment if the one before it has had to give up.
constexpr Duration kWaitForDriver = 1s;
constexpr Duration kWaitAgain = 1ms;

thread_local bool in_host_callback = false;

bool IsKept(std::span<const int64_t> kept, int index) {
  return std::ranges::find(kept, index) != kept.end();
}

void CheckDonations(const Program& program, const Shard& shard, std::span<const int64_t> kept) {
  std::unordered_map<const Buffer*, bool> seen(shard.arguments.size());
  for (int i = 0; i < std::ssize(shard.arguments); ++i) {
    const bool donate = std::ranges::binary_search(program.donated, i) && !IsKept(kept, i);
    const auto [earlier, is_new] = seen.try_emplace(shard.arguments[i], donate);
    if (is_new || !(donate || earlier->second)) continue;
    throw Error(Code::kInvalidArgument,
                !donate           ? "Attempt to use a buffer that was previously donated"
                : earlier->second ? "Attempt to donate the same buffer twice"
                                  : "Attempt to donate a buffer which is used",
                " in the same call to Execute() (flattened argument ", i, " of ", program.name,
                "). Pass a copy for one of the two uses.");
  }
}

// Takes hold of the arguments, having checked them as XLA's own clients do.
std::vector<ContentsPtr> Hold(const Client& client, const Program& program, const Shard& shard,
                              std::span<const int64_t> kept) {
  if (shard.arguments.size() != program.num_parameters) {
    throw Error(Code::kInvalidArgument, "Execution supplied ", shard.arguments.size(),
                " buffers but compiled program expected ", program.num_parameters, " buffers");
  }
  std::vector<ContentsPtr> arguments;
  arguments.reserve(shard.arguments.size());
  for (const Buffer* buffer : shard.arguments) {
    if (buffer->device() != shard.device) {
      throw Error(Code::kInvalidArgument, "weft: argument ", arguments.size(), " of ", program.name,
                  " is on device ", buffer->device(), ", but the program runs on device ",
                  shard.device);
    }
    arguments.push_back(client.Read(*buffer));
  }
  if (!program.donated.empty()) CheckDonations(program, shard, kept);
  return arguments;
}

// Returns whether the driver has room too.
bool WaitForRoom(Client& client, std::span<const Shard> shards) {
  if (client.forked()) return true;
  const size_t depth = client.device().depth();
  bool has_room = true;
  for (const Shard& shard : shards) {
    while (const EventPtr oldest =
               client.backlog().Obstacle(shard.device, std::max(depth, kLeastDepth))) {
      // After an interruption the launch goes ahead, so that the exception is all the caller sees.
      if (!client.host().Block([&](Duration limit) { return oldest->WaitFor(limit); })) {
        return false;
      }
    }
    if (!has_room || depth >= kLeastDepth) continue;
    const EventPtr earlier = client.backlog().Behind(shard.device, depth);
    if (!earlier) continue;
    const bool is_stalled = client.backlog().Behind(shard.device, depth + 1) != nullptr;
    has_room = earlier->WaitFor(is_stalled ? kWaitAgain : kWaitForDriver);
  }
  return has_room;
}

// A loop that never waits for its results must still end when the job does, or loses a process
// that it needs. Its arguments are left as they are, since they are its last good state.
bool RefuseIfBroken(Client& client, const Program& program, std::span<Shard> shards) {
  const std::shared_ptr<Node> node = client.node();
  Membership& membership = node->membership();
  const std::optional<Error> failure =
      membership.news() == 0 ? std::nullopt : membership.WhyBroken(*program.clique);
  if (!failure || shards.empty()) return false;
  membership.NoteError();
  const std::string& label = program.loaded.at(shards[0].device).collectives.front().label;
  const EventPtr failed = Event::Failed(
      Error(failure->code(), "weft: ", About(label, Cat("failed: ", failure->what()))));
  node->NoteFailedLaunch(*failed->error());
  for (Shard& shard : shards) {
    shard.done = failed;
    for (const Program::Output& output : program.outputs) {
      shard.results.push_back(client.MakeContents(shard.device, *output.shape, failed, failed));
    }
  }
  client.host().RaiseInCaller(failed->error()->what());
  return true;
}

// Lets a launch with collectives go to the driver only behind all earlier ones on its devices.
class InOrder final : public Admission {
 public:
  InOrder(Client& client, std::span<Task> tasks) : client_(client), tasks_(tasks) {}

  bool Enter() override {
    std::lock_guard lock(client_.launch_order());
    for (const Task& task : tasks_) {
      if (!client_.handed_over(task.device())->ready()) return false;
    }
    handed_over_ = std::make_shared<Event>();
    for (const Task& task : tasks_) {
      task.context()->Start(client_.node());
      client_.handed_over(task.device()) = handed_over_;
    }
    return true;
  }

  void Leave() override { handed_over_->Set(); }

 private:
  Client& client_;
  std::span<Task> tasks_;
  EventPtr handed_over_;
};

// The other processes count a launch that never ran here, and must hear that it failed.
void Abandon(Client& client, std::span<Task> tasks, const Error& error) {
  std::lock_guard lock(client.launch_order());
  for (const Task& task : tasks) {
    if (!task.context()->started()) task.context()->Start(client.node());
    task.context()->End(error);
  }
}

// Returns false if the tasks must be queued after all.
bool RunDirectly(Client& client, const Program& program, std::span<Task> tasks,
                 std::span<Shard> shards) {
  std::vector<Execution> executions;
  executions.reserve(tasks.size());
  // What goes wrong before the driver has them is dealt with in one place, on the other path.
  const auto prepare = [&] {
    for (Task& task : tasks) executions.push_back(task.MakeExecution());
  };
  if (Attempt(prepare)) return false;
  InOrder in_order(client, tasks);
  if (!client.device().Run(executions, program.clique ? &in_order : nullptr)) return false;
  for (size_t i = 0; i < tasks.size(); ++i) {
    shards[i].done = tasks[i].Finish(executions[i], shards[i].results);
    if (!client.forked()) client.backlog().Add(shards[i].device, shards[i].done, 0);
  }
  return true;
}

// JAX waits for a device's effects by waiting for its latest launch that has any. So that one must
// not be seen to end before those that are in the device's other queues.
EventPtr AfterEarlierLaunches(Client& client, int device, EventPtr done) {
  std::vector<EventPtr> earlier = client.backlog().Unfinished(device);
  if (earlier.empty()) return done;
  earlier.back()->Hurry();
  auto last = std::make_shared<Event>();
  Join(std::move(earlier))->OnReady([done, last](const auto&) { Forward(*done, last); });
  return last;
}

void Enqueue(Client& client, const Program& program, std::span<Task> tasks,
             std::span<Shard> shards) {
  std::unique_lock lock(client.launch_order(), std::defer_lock);
  if (program.clique) lock.lock();
  // Devices may share the driver's room for launches. If one went ahead, its later launches could
  // fill that, and wait for ever for another device that now can't hand this one over.
  std::shared_ptr<std::latch> together;
  if (program.clique && tasks.size() > 1 && client.device().in_program()) {
    together = std::make_shared<std::latch>(tasks.size());
  }
  for (size_t i = 0; i < tasks.size(); ++i) {
    Task& task = tasks[i];
    const int device = task.device();
    size_t weight = 0;
    for (const ContentsPtr& argument : task.arguments) weight += argument->weight.exchange(0);
    shards[i].done = task.Promise(shards[i].results);
    Stream stream = Stream::OfCaller(device);
    EventPtr before = Event::Succeeded();
    if (program.clique) {
      stream = {Stream::Kind::kCollectives, device};
      task.context()->Start(client.node());
      before = std::exchange(client.handed_over(device), task.issued());
    }
    const EventPtr room =
        client.forked() ? nullptr : client.backlog().Behind(device, client.device().depth());
    client.Submit(stream, [before, room, together, task = std::move(task)]() mutable {
      while (!before->WaitFor(1h) || (room && !room->WaitFor(1h))) continue;
      task.Run(together.get());
    });
    if (client.forked()) continue;
    const EventPtr own = shards[i].done;
    if (!program.callbacks.empty()) shards[i].done = AfterEarlierLaunches(client, device, own);
    client.backlog().Add(device, own, weight);
  }
}

}  // namespace

bool SetInCallback(bool in_callback) { return std::exchange(in_host_callback, in_callback); }

void Launch(Client& client, const std::shared_ptr<const Program>& program, std::span<Shard> shards,
            std::span<const int64_t> kept) {
  if (program->clique) {
    if (in_host_callback) {
      throw Error(Code::kFailedPrecondition, "weft: ", program->name,
                  " has collectives, so it cannot run inside a host callback: the launch that made "
                  "the callback may be holding the device");
    }
    if (!client.has_threads()) client.RequireThreads(program->name + " has collectives");
  }
  const bool has_room = WaitForRoom(client, shards);
  if (program->clique && RefuseIfBroken(client, *program, shards)) return;

  std::vector<Task> tasks;
  tasks.reserve(shards.size());
  for (const Shard& shard : shards) tasks.emplace_back(client, program, shard.device);
  try {
    for (size_t i = 0; i < shards.size(); ++i) {
      tasks[i].arguments = Hold(client, *program, shards[i], kept);
    }
  } catch (const Error& error) {
    if (program->clique) Abandon(client, tasks, error);
    throw;
  }
  for (const Shard& shard : shards) {
    for (const int index : program->donated) {
      if (!IsKept(kept, index)) shard.arguments[index]->Donate();
    }
  }
  if (!has_room || !std::ranges::all_of(tasks, &Task::CanGoDirectly) ||
      !RunDirectly(client, *program, tasks, shards)) {
    Enqueue(client, *program, tasks, shards);
  }
}

}  // namespace weft
