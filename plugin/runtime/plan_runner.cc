#include "runtime/plan_runner.h"

#include <bit>
#include <cstring>
#include <deque>

#include "runtime/library.h"
#include "runtime/value.h"

namespace weft {
namespace {

// How many stages a loop may have with the driver at once.
constexpr size_t kMostUnfinished = 32;

using Values = std::vector<ValuePtr>;  // A token is null.

bool IsToken(const Shape& shape) { return shape.type == ElementType::kToken; }

bool IsSigned(const Shape& shape) {
  return shape.type >= ElementType::kS8 && shape.type <= ElementType::kS64;
}

// A whole number, cut down to the type of a scalar, and extended again as that type is.
int64_t Wrap(uint64_t number, const Shape& shape) {
  const int unused = 64 - shape.bits();
  number <<= unused;
  return IsSigned(shape) ? static_cast<int64_t>(number) >> unused : number >> unused;
}

ValuePtr Scalar(const ShapePtr& shape, int64_t number) {
  static_assert(std::endian::native == std::endian::little);
  HostMemory memory = AllocateHost(sizeof(number));
  std::memcpy(memory.get(), &number, sizeof(number));
  return std::make_shared<Value>(shape, Value::Rows{std::move(memory)});
}

bool Holds(Step::Comparison comparison, int64_t left, int64_t right, const Shape& shape) {
  const std::strong_ordering order =
      IsSigned(shape) ? left <=> right
                      : static_cast<uint64_t>(left) <=> static_cast<uint64_t>(right);
  const bool outcomes[] = {std::is_lt(order),   std::is_lteq(order), std::is_gt(order),
                           std::is_gteq(order), std::is_neq(order),  std::is_eq(order)};
  return outcomes[static_cast<int>(comparison)];
}

class PlanRunner {
 public:
  explicit PlanRunner(const PlanSetting& setting)
      : setting_(setting),
        device_(setting.client.device()),
        slots_(setting.program.plan.num_slots) {}
  ~PlanRunner();

  EventPtr Run(std::vector<ArrayPtr>& arrays);

 private:
  // Replaces the block's arguments with its results.
  void RunBlock(const Block& block, Values& values);
  // These replace the step's inputs with its outputs.
  void RunStep(const Step& step, Values& values);
  void RunStage(const Step& step, Values& values);
  void RunCollective(const Step& step, Values& values);
  void RunOnLinks(const Step& step, Values& values);
  bool Offer(const Step& step, Values& values);
  void RunLibrary(const Step& step, Values& values);
  void RunCallback(const Step& step, Values& values);
  void RunFor(const Step& step, Values& values);

  void Store(const std::vector<int>& slots, Values& values);
  // Gives the Communicator the collectives that were held back.
  void OfferHeld();
  bool IsBesideHeld(const Step& step) const;
  // Waits until the background has no use for the links.
  void Drain() { in_background_->Await(); }
  // Whether a step can go ahead while the library is at work.
  bool IsBesideFlight(const Step& step) const;
  void Land();
  int64_t ReadNumber(Value& value);
  // The launch fails if the event does.
  void Track(EventPtr event);
  void AwaitUnfinished(size_t most);

  const PlanSetting& setting_;
  Device& device_;
  Values slots_;
  std::deque<EventPtr> unfinished_;
  EventPtr last_stage_ = Event::Succeeded();
  EventPtr in_background_ = Event::Succeeded();
  // A Communicator may block, so its background collectives wait until the next stage is queued.
  std::vector<std::pair<const Step*, Values>> held_;
  std::optional<Library::Flight> flight_;
  std::span<const int> in_flight_;  // The slots that it fills.
};

PlanRunner::~PlanRunner() {
  if (in_background_->ready()) return;
  // The plan has failed, and the launch can't end in the middle of a collective.
  setting_.context->background().Cancel();
  Attempt([&] { Drain(); });
}

EventPtr PlanRunner::Run(std::vector<ArrayPtr>& arrays) {
  Values values;
  for (ArrayPtr& array : arrays) {
    Track(array->ready);
    values.push_back(std::make_shared<Value>(std::move(array)));
  }
  arrays.clear();
  RunBlock(setting_.program.plan.main, values);
  Drain();
  for (const Program::Output& output : setting_.program.outputs) {
    const ValuePtr value = std::move(values.at(arrays.size()));
    arrays.push_back(IsToken(*output.shape) ? device_.Put(setting_.device, output.shape, {})
                                            : value->ToDevice(device_, setting_.device));
  }
  for (ArrayPtr& array : arrays) {
    // If it is also an argument or another result, donating one would take the other along.
    if (array.use_count() > 1) array = device_.Copy(array, setting_.device);
    if (!array->ready->succeeded()) unfinished_.push_back(array->ready);
  }
  return Join({unfinished_.begin(), unfinished_.end()});
}

void PlanRunner::Store(const std::vector<int>& slots, Values& values) {
  for (size_t i = 0; i < slots.size(); ++i) slots_[slots[i]] = std::move(values.at(i));
}

void PlanRunner::RunBlock(const Block& block, Values& values) {
  const auto load = [&](const std::vector<int>& slots) {
    values.clear();
    for (const int slot : slots) values.push_back(slots_[slot]);
  };
  Store(block.arguments, values);
  for (const Step& step : block.steps) {
    if (!held_.empty() && !IsBesideHeld(step)) OfferHeld();
    if (flight_ && !IsBesideFlight(step)) Land();
    load(step.inputs);
    for (const int slot : step.taken) slots_[slot].reset();
    if (step.background && setting_.program.communicator) {
      held_.emplace_back(&step, std::move(values));
    } else {
      RunStep(step, values);
      Store(step.outputs, values);
    }
    for (const int slot : step.dead) slots_[slot].reset();
    if (step.kind == Step::Kind::kStage) OfferHeld();
  }
  OfferHeld();
  Land();
  load(block.results);
  for (const int slot : block.leftovers) slots_[slot].reset();
}

void PlanRunner::RunStep(const Step& step, Values& values) {
  using enum Step::Kind;
  switch (step.kind) {
    case kStage:
      return RunStage(step, values);
    case kCollective:
      return RunCollective(step, values);
    case kLibrary:
      return RunLibrary(step, values);
    case kCallback:
      return RunCallback(step, values);
    case kFor:
      return RunFor(step, values);
    case kConstant:
      return values.push_back(Scalar(step.shapes.at(0), step.number));
    case kFetch:
      // A Communicator takes them where they are.
      if (setting_.program.communicator) return;
      for (const ValuePtr& value : values) value->Fetch(device_);
      return;
    case kWait:
      for (const ValuePtr& value : values) value->Await();
      return;
    case kWhile:
      for (;; RunBlock(step.blocks.at(1), values)) {
        Values condition = values;
        RunBlock(step.blocks.at(0), condition);
        if (ReadNumber(*condition.at(0)) == 0) return;
      }
    case kIf:
      return RunBlock(step.blocks.at(ReadNumber(*values.at(0)) != 0 ? 0 : 1), values);
    case kCase: {
      // A choice that is out of range picks the last.
      const uint64_t choice = ReadNumber(*values.at(0));
      return RunBlock(step.blocks.at(std::min<uint64_t>(choice, step.blocks.size() - 1)), values);
    }
  }
}

void PlanRunner::RunStage(const Step& step, Values& values) {
  for (const int position : step.overwritten) {
    ValuePtr& value = values.at(position);
    const ArrayPtr& array = value->ToDevice(device_, setting_.device);
    if (value.use_count() == 1 && array.use_count() == 1) continue;
    value = std::make_shared<Value>(device_.Copy(array, setting_.device));
  }
  Execution execution{setting_.loaded.stages.at(step.index)};
  execution.arguments.reserve(values.size());
  for (const ValuePtr& value : values) {
    execution.arguments.push_back(value->ToDevice(device_, setting_.device));
  }
  device_.Run({&execution, 1});
  if (execution.done->failed()) execution.done->Await();
  values.clear();
  for (ArrayPtr& result : execution.results) {
    values.push_back(std::make_shared<Value>(std::move(result)));
  }
  Track(last_stage_ = execution.done);
}

void PlanRunner::RunCollective(const Step& step, Values& values) {
  if (!Offer(step, values)) RunOnLinks(step, values);
}

void PlanRunner::RunOnLinks(const Step& step, Values& values) {
  std::vector<Value::Rows> operands, results;
  std::vector<Bytes> inputs;
  std::vector<MutableBytes> outputs;
  for (const ValuePtr& value : values) value->Fetch(device_);
  for (const ValuePtr& value : values) {
    inputs.emplace_back(operands.emplace_back(value->ToHost(device_)).memory.get(),
                        value->shape()->host_size());
  }
  values.clear();
  const EventPtr over = step.background ? std::make_shared<Event>() : Event::Succeeded();
  for (const ShapePtr& shape : step.shapes) {
    results.push_back({AllocateHost(shape->host_size()), over});
    outputs.emplace_back(results.back().memory.get(), shape->host_size());
    values.push_back(std::make_shared<Value>(shape, results.back()));
  }
  if (!step.background) {
    for (const Value::Rows& operand : operands) operand.filled->Await();
    // Peers had better fail with this launch than get part of it.
    AwaitUnfinished(kMostUnfinished);
    Drain();
    return setting_.context->Run(step.index, inputs, outputs);
  }
  // With no wait for the stage, a fast link would take gathers any distance ahead of the device.
  auto work = [context = setting_.context, index = step.index, stage = last_stage_, operands,
               results, inputs, outputs] {
    stage->Await();
    for (const Value::Rows& operand : operands) operand.filled->Await();
    context->Run(index, inputs, outputs);
  };
  const auto done = [over, before = in_background_](bool ran, const std::optional<Error>& error) {
    if (ran) return over->Set(error);
    over->Set(before->failed() ? before->error() : Error(Code::kCancelled, "weft: a plan failed"));
  };
  setting_.context->background().Submit({.work = std::move(work), .done = done});
  in_background_ = over;
}

void PlanRunner::OfferHeld() {
  for (auto& [step, values] : std::exchange(held_, {})) {
    RunCollective(*step, values);
    Store(step->outputs, values);
  }
}

bool PlanRunner::IsBesideHeld(const Step& step) const {
  const auto is_read = [&](const auto& held) {
    return std::ranges::find_first_of(step.inputs, held.first->outputs) != step.inputs.end();
  };
  return (step.kind == Step::Kind::kStage || step.background) &&
         std::ranges::none_of(held_, is_read);
}

bool PlanRunner::Offer(const Step& step, Values& values) {
  if (!setting_.program.communicator || !setting_.loaded.offered.at(step.index)) return false;
  std::vector<ArrayPtr> operands;
  for (const ValuePtr& value : values) {
    operands.emplace_back(value->ToDevice(device_, setting_.device))->ready->Await();
  }
  Drain();
  setting_.context->AwaitTurn();
  std::optional<std::vector<ArrayPtr>> results =
      setting_.program.communicator(setting_.device, step.index, operands, step.shapes);
  if (!results) return false;
  values.clear();
  for (ArrayPtr& result : *results) {
    Track(result->ready);
    values.push_back(std::make_shared<Value>(std::move(result)));
  }
  return true;
}

void PlanRunner::RunLibrary(const Step& step, Values& values) {
  RawDevice& raw = *device_.raw();
  std::vector<Library::Transfer> transfers;
  std::vector<EventPtr> ready;
  for (size_t i = 0; i < values.size(); ++i) {
    const Operation& operation = setting_.context->operation(step.collectives.at(i));
    const bool gets_nothing =
        !operation.group || (operation.kind == OpKind::kPermute && operation.source < 0);
    const ArrayPtr output = raw.Allocate(setting_.device, step.shapes.at(i), gets_nothing);
    Track(ready.emplace_back(output->ready));
    if (operation.group) {
      const ArrayPtr input = values[i]->ToDevice(device_, setting_.device);
      ready.push_back(input->ready);
      transfers.push_back({step.collectives[i], input, output});
    }
    values[i] = std::make_shared<Value>(output);
  }
  if (transfers.empty()) return;
  for (const EventPtr& each : ready) each->Await();
  AwaitUnfinished(kMostUnfinished);
  Drain();
  flight_.emplace(*setting_.program.library, *setting_.context, raw, setting_.device);
  flight_->Start(std::move(transfers));
  in_flight_ = step.outputs;
}

bool PlanRunner::IsBesideFlight(const Step& step) const {
  using enum Step::Kind;
  const bool is_plain = step.kind == kStage || step.kind == kFetch || step.kind == kConstant ||
                        step.kind == kWait ||
                        (step.kind == kCollective && !setting_.program.communicator);
  return is_plain && std::ranges::find_first_of(step.inputs, in_flight_) == step.inputs.end();
}

void PlanRunner::Land() {
  if (!flight_) return;
  Drain();
  flight_->Land();
  flight_.reset();
}

void PlanRunner::RunCallback(const Step& step, Values& values) {
  // Earlier stages may have effects that it must come after.
  AwaitUnfinished(0);
  Drain();
  std::vector<HostArray> arguments, results;
  for (const ValuePtr& value : values) {
    arguments.push_back(value ? HostArray{value->shape(), value->OnHost(device_)} : HostArray{});
  }
  values.clear();
  for (const ShapePtr& shape : step.shapes) {
    if (IsToken(*shape)) {
      results.emplace_back();
      values.emplace_back();
    } else {
      results.push_back({shape, AllocateHost(shape->host_size())});
      values.push_back(std::make_shared<Value>(shape, Value::Rows{results.back().memory}));
    }
  }
  setting_.program.callbacks.at(step.index)(arguments, results);
}

void PlanRunner::RunFor(const Step& step, Values& values) {
  const ShapePtr& shape = step.shapes.at(step.index);
  const int64_t limit = ReadNumber(*values.back());
  values.pop_back();
  for (int64_t counter = ReadNumber(*values.at(step.index));
       Holds(step.comparison, counter, limit, *shape);) {
    RunBlock(step.blocks.at(0), values);
    counter = Wrap(static_cast<uint64_t>(counter) + step.number, *shape);
    values[step.index] = Scalar(shape, counter);
  }
}

int64_t PlanRunner::ReadNumber(Value& value) {
  uint64_t number = 0;
  std::memcpy(&number, value.OnHost(device_).get(),
              std::min(value.shape()->host_size(), sizeof(number)));
  return Wrap(number, *value.shape());
}

void PlanRunner::Track(EventPtr event) {
  if (event->succeeded() || (!unfinished_.empty() && unfinished_.back() == event)) return;
  unfinished_.push_back(std::move(event));
  AwaitUnfinished(kMostUnfinished);
}

void PlanRunner::AwaitUnfinished(size_t most) {
  while (!unfinished_.empty() && (unfinished_.size() > most || unfinished_.front()->ready())) {
    unfinished_.front()->Await();
    unfinished_.pop_front();
  }
}

}  // namespace

EventPtr RunPlan(const PlanSetting& setting, std::vector<ArrayPtr>& arrays) {
  return PlanRunner(setting).Run(arrays);
}

}  // namespace weft
