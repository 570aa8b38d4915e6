#include "tests/fake_device.h"

#include <cstring>
#include <numeric>

namespace weft::test {
namespace {

struct FakeArray final : Array {
  FakeArray(ShapePtr shape, int device, EventPtr ready)
      : Array(std::move(shape), device, std::move(ready)), numbers(this->shape->count()) {}

  static Numbers& Of(const ArrayPtr& array) { return static_cast<FakeArray&>(*array).numbers; }

  Numbers numbers;
};

struct FakeExecutable final : Executable {
  StageBody body;
};

class FakeHost final : public Host {
 public:
  explicit FakeHost(std::vector<std::string>& raised) : raised_(raised) {}

  bool Block(const std::function<bool(Duration)>& wait) override {
    while (!wait(100ms)) continue;
    return true;
  }
  void RaiseInCaller(const std::string& text) override { raised_.push_back(text); }
  void Release() override {}

 private:
  std::vector<std::string>& raised_;
};

}  // namespace

ShapePtr ListShape(int64_t size) { return std::make_shared<Shape>(ElementType::kS32, Dims{size}); }
ShapePtr ScalarShape() { return std::make_shared<Shape>(ElementType::kS32, Dims{}); }

void FakeDevice::Enqueue(int device, std::function<void()> work) {
  std::unique_lock lock(mutex_);
  Queue& queue = queues_.try_emplace(device, "fake-device").first->second;
  lock.unlock();
  queue.Submit(std::move(work));
}

void FakeDevice::Pause(int device, EventPtr until) {
  Enqueue(device, [until] { until->Await(); });
}

void FakeDevice::Stop() {
  for (auto& [device, queue] : queues_) queue.Stop();
}

ArrayPtr FakeDevice::Put(int device, const ShapePtr& shape, HostView from) {
  const auto array = std::make_shared<FakeArray>(shape, device, Event::Succeeded());
  Gather(static_cast<const std::byte*>(from.data), from.strides, *shape,
         reinterpret_cast<std::byte*>(array->numbers.data()));
  return array;
}

EventPtr FakeDevice::Get(const ArrayPtr& array, HostMemory to) {
  ++gets;
  const auto done = std::make_shared<Event>();
  Enqueue(array->device, [array, to, done] {
    done->Set(Attempt([&] {
      array->ready->Await();
      std::memcpy(to.get(), FakeArray::Of(array).data(), array->shape->host_size());
    }));
  });
  return done;
}

ArrayPtr FakeDevice::Copy(const ArrayPtr& array, int device) {
  const ArrayPtr copy =
      std::make_shared<FakeArray>(array->shape, device, std::make_shared<Event>());
  Enqueue(array->device, [array, copy] {
    copy->ready->Set(Attempt([&] {
      array->ready->Await();
      FakeArray::Of(copy) = FakeArray::Of(array);
    }));
  });
  return copy;
}

bool FakeDevice::Run(std::span<Execution> executions, Admission* admission) {
  if (admission != nullptr && !admission->Enter()) return false;
  for (Execution& execution : executions) {
    const int device = execution.executable->device;
    execution.done = std::make_shared<Event>();
    for (const ShapePtr& shape : execution.executable->results) {
      execution.results.push_back(std::make_shared<FakeArray>(shape, device, execution.done));
    }
    Enqueue(device, [execution] {
      execution.done->Set(Attempt([&] {
        std::vector<Numbers*> arguments;
        for (const ArrayPtr& argument : execution.arguments) {
          argument->ready->Await();
          arguments.push_back(&FakeArray::Of(argument));
        }
        const auto results = static_cast<FakeExecutable&>(*execution.executable).body(arguments);
        for (size_t i = 0; i < results.size(); ++i)
          FakeArray::Of(execution.results[i]) = results[i];
      }));
    });
    ++runs;
  }
  if (admission != nullptr) admission->Leave();
  return true;
}

FakeJob::FakeJob(const Layout& layout, bool in_program) : cluster_(layout) {
  for (int process = 0; process < cluster_.topology().num_processes(); ++process) {
    clients_.push_back(std::make_unique<Client>(
        std::make_shared<Epochs>(cluster_.shared_node(process)),
        std::make_shared<FakeDevice>(in_program), nullptr, std::make_unique<FakeHost>(raised),
        std::vector<DeviceInfo>(cluster_.devices().size()), "fake"));
  }
}

FakeJob::~FakeJob() {
  for (const auto& client : clients_) CHECK(client->Drain(60s));
}

BufferPtr FakeJob::Put(int device, const Numbers& numbers, ShapePtr shape) {
  if (!shape) shape = ListShape(numbers.size());
  return std::make_shared<weft::Buffer>(
      shape, device, MemoryKind::kDevice,
      CopyFromHost(ClientOf(device), device, shape, {numbers.data(), shape->HostStrides()}));
}

Numbers FakeJob::Get(const BufferPtr& buffer) {
  Numbers numbers(buffer->shape().count());
  CopyToHost(ClientOf(buffer->device()), *buffer, buffer->shape(),
             reinterpret_cast<std::byte*>(numbers.data()))
      ->Await();
  return numbers;
}

std::vector<std::vector<BufferPtr>> FakeJob::Launch(
    const ProgramSpec& spec, const std::vector<std::vector<BufferPtr>>& arguments) {
  Client& client = ClientOf(arguments.at(0).at(0)->device());
  const auto program = std::make_shared<Program>();
  program->name = "test";
  program->num_parameters = arguments[0].size();
  program->donated = spec.donated;
  program->plan = {spec.plan, 32};
  program->is_one_stage = program->plan.is_one_stage();
  program->callbacks = spec.callbacks;
  if (spec.num_collectives > 0) program->clique = MakeClique(spec.devices);
  for (const ShapePtr& shape : spec.outputs) program->outputs.push_back({shape, {}});

  std::vector<Shard> shards;
  for (const std::vector<BufferPtr>& own : arguments) {
    Shard& shard = shards.emplace_back(own.at(0)->device());
    for (const BufferPtr& argument : own) shard.arguments.push_back(argument.get());
    DeviceProgram& loaded = program->loaded[shard.device];
    for (const StageSpec& stage : spec.stages) {
      const auto executable = std::make_shared<FakeExecutable>();
      executable->device = shard.device;
      executable->results = stage.results;
      executable->body = stage.body;
      loaded.stages.push_back(executable);
    }
    const auto group = std::make_shared<Group>(spec.devices, shard.device, client.node()->fabric());
    for (int i = 0; i < spec.num_collectives; ++i) {
      loaded.collectives.push_back(
          {OpKind::kAllReduce, Reducer::kSum, DType::kS32, uint32_t(i), "the sum", group});
    }
    loaded.collectives.push_back(
        {.kind = OpKind::kBarrier, .label = "the barrier", .group = group});
  }
  weft::Launch(client, program, shards);
  std::vector<std::vector<BufferPtr>> results;
  for (Shard& shard : shards) {
    results.emplace_back();
    for (size_t i = 0; i < spec.outputs.size(); ++i) {
      results.back().push_back(std::make_shared<weft::Buffer>(
          spec.outputs[i], shard.device, MemoryKind::kDevice, std::move(shard.results[i])));
    }
  }
  return results;
}

void Eventually(const std::function<bool()>& condition) {
  const Time deadline = Clock::now() + 30s;
  while (!condition() && Clock::now() < deadline) std::this_thread::sleep_for(1ms);
  CHECK(condition());
}

StageSpec Add(int amount, ShapePtr shape, bool donated) {
  return {[=](std::span<Numbers* const> arguments) {
            Numbers sum = *arguments[0];
            for (int32_t& each : sum) each += amount;
            if (donated) *arguments[0] = sum;
            return std::vector<Numbers>{sum};
          },
          {shape}};
}

ProgramSpec OneStage(std::vector<int> devices, StageSpec stage, int num_arguments) {
  std::vector<int> inputs(num_arguments), outputs(stage.results.size());
  std::iota(inputs.begin(), inputs.end(), 1);
  std::iota(outputs.begin(), outputs.end(), 1 + num_arguments);
  return {.devices = std::move(devices),
          .plan = {inputs, {{.inputs = inputs, .outputs = outputs}}, outputs},
          .stages = {stage},
          .outputs = stage.results};
}

}  // namespace weft::test
