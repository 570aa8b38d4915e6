// Turns what Python has compiled and loaded into a Program, which then needs no Python to run.
#include <nanobind/stl/string_view.h>

#include "python/arrays.h"
#include "python/bindings.h"

namespace weft::python {
namespace {

nb::bytes ToBytes(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }

std::string FromBytes(const nb::object& object) {
  const auto bytes = nb::cast<nb::bytes>(object);
  return {bytes.c_str(), bytes.size()};
}

template <typename T>
void Read(nb::handle object, const char* name, T& field) {
  if constexpr (std::is_enum_v<T>) {
    field = static_cast<T>(nb::cast<int>(object.attr(name)));
  } else if constexpr (requires { field.emplace_back(); }) {
    field = nb::cast<T>(nb::list(object.attr(name)));
  } else {
    field = nb::cast<T>(object.attr(name));
  }
}

// From the artifact's message of the same name.
Block ToBlock(nb::handle message) {
  Block block;
  Read(message, "arguments", block.arguments);
  Read(message, "results", block.results);
  Read(message, "leftovers", block.leftovers);
  for (const nb::handle each : message.attr("steps")) {
    Step& step = block.steps.emplace_back();
    Read(each, "kind", step.kind);
    Read(each, "index", step.index);
    Read(each, "inputs", step.inputs);
    Read(each, "outputs", step.outputs);
    Read(each, "dead", step.dead);
    Read(each, "number", step.number);
    Read(each, "comparison", step.comparison);
    Read(each, "background", step.background);
    Read(each, "collectives", step.collectives);
    Read(each, "overwritten", step.overwritten);
    Read(each, "taken", step.taken);
    for (const nb::handle type : each.attr("output_types")) {
      ElementType element;
      Dims dims;
      Read(type, "element", element);
      Read(type, "dimensions", dims);
      step.shapes.push_back(std::make_shared<Shape>(element, std::move(dims)));
    }
    for (const nb::handle inner : each.attr("blocks")) step.blocks.push_back(ToBlock(inner));
  }
  return block;
}

class PythonReports final : public Reports {
 public:
  explicit PythonReports(nb::object program) : program_(std::move(program)) {}

  std::string OptimizedHlo() override {
    return CallPython([&] { return FromBytes(Call("optimized_hlo")); });
  }
  std::string Serialize() override {
    return CallPython([&] { return FromBytes(Call("serialize")); });
  }
  Attributes CostAnalysis() override {
    return CallPython([&] {
      Attributes costs;
      for (const auto [key, value] : nb::cast<nb::dict>(Call("cost_analysis"))) {
        costs[nb::cast<std::string>(key)] = static_cast<float>(nb::cast<double>(value));
      }
      return costs;
    });
  }
  Statistics MemoryAnalysis() override {
    return CallPython([&] { return nb::cast<Statistics>(Call("memory_analysis")); });
  }

 private:
  nb::object Call(const char* method) const { return program_.get().attr(method)(); }

  Held program_;
};

nb::list Describe(std::span<const HostArray> arrays) {
  nb::list list;
  for (const auto& [shape, memory] : arrays) {
    list.append(
        !shape ? nb::none()
               : nb::object(nb::make_tuple(NumpyBytes(memory.get(), shape->host_size(), memory),
                                           static_cast<int>(shape->type), shape->dims)));
  }
  return list;
}

HostCallback ToCallback(nb::handle function) {
  return [held = std::make_shared<Held>(nb::borrow(function))](auto arguments, auto results) {
    WithGil([&] { held->get()(Describe(arguments), Describe(results)); });
  };
}

Communicator ToCommunicator(nb::object offer) {
  return [held = std::make_shared<Held>(std::move(offer))](int device, int collective,
                                                           auto operands, auto shapes) {
    return WithGil([&]() -> std::optional<std::vector<ArrayPtr>> {
      nb::list arrays, types;
      for (const ArrayPtr& operand : operands) arrays.append(ArrayHandle{operand});
      for (const ShapePtr& shape : shapes) {
        types.append(nb::make_tuple(static_cast<int>(shape->type), shape->dims, Dims()));
      }
      const nb::object answer = held->get()(device, collective, arrays, types);
      if (answer.is_none()) return std::nullopt;
      std::vector<ArrayPtr> results;
      for (const nb::handle result : answer) results.push_back(nb::cast<ArrayHandle>(result).array);
      return results;
    });
  };
}

class PythonCompiler final : public Compiler {
 public:
  PythonCompiler(nb::object backend, std::shared_ptr<Epochs> epochs, std::shared_ptr<Device> device)
      : backend_(std::move(backend)), epochs_(std::move(epochs)), device_(std::move(device)) {}

  std::shared_ptr<Program> Compile(std::string_view code, std::string_view format,
                                   std::string_view options) override {
    return CallPython([&] {
      return ToProgram(backend_.get().attr("compile")(ToBytes(code), format, ToBytes(options)));
    });
  }

  std::shared_ptr<Program> Load(std::string_view serialized, std::string_view options) override {
    return CallPython([&] {
      return ToProgram(backend_.get().attr("load")(ToBytes(serialized), ToBytes(options)));
    });
  }

 private:
  // From a jax_plugins.weft.drivers.program.Program.
  std::shared_ptr<Program> ToProgram(const nb::object& from) const {
    auto program = std::make_shared<Program>();
    const nb::object artifact = from.attr("artifact");
    Read(artifact, "name", program->name);
    Read(artifact, "fingerprint", program->fingerprint);
    Read(artifact, "num_replicas", program->num_replicas);
    Read(artifact, "num_partitions", program->num_partitions);
    Read(artifact, "reports_success", program->reports_success);
    Read(artifact, "num_slots", program->plan.num_slots);
    program->plan.main = ToBlock(artifact.attr("plan"));
    program->is_one_stage = program->plan.is_one_stage();
    Read(from, "num_parameters", program->num_parameters);
    Read(from, "donated", program->donated);
    Read(from, "structure", program->structure);
    program->device_assignment = FromBytes(from.attr("device_assignment"));
    for (const nb::handle output : from.attr("outputs")) {
      program->outputs.push_back(
          {ToShape(output[0]), static_cast<MemoryKind>(nb::cast<int>(output[1]))});
    }
    if (const nb::object clique = from.attr("clique"); !clique.is_none()) {
      program->clique = std::make_shared<Clique>(
          Clique{nb::cast<std::vector<int>>(clique[0]), nb::cast<uint64_t>(clique[1])});
    }
    for (const nb::handle each : from.attr("callbacks")) {
      program->callbacks.push_back(ToCallback(each));
    }
    if (nb::object offer = from.attr("communicator"); !offer.is_none()) {
      program->communicator = ToCommunicator(std::move(offer));
    }
    if (const nb::object library = from.attr("library"); !library.is_none()) {
      program->library = nb::cast<LibraryHandle>(library).library;
    }
    for (const auto [key, part] : nb::cast<nb::dict>(from.attr("parts"))) {
      const int device = program->local_devices.emplace_back(nb::cast<int>(key));
      program->loaded[device] = ToDeviceProgram(part, device);
    }
    program->reports = std::make_unique<PythonReports>(from);
    return program;
  }

  DeviceProgram ToDeviceProgram(nb::handle part, int device) const {
    DeviceProgram loaded;
    for (const nb::handle stage : part.attr("stages")) {
      loaded.stages.push_back(nb::cast<ExecutableHandle>(stage).executable);
    }
    for (const nb::handle constant : part.attr("constants")) {
      const ShapePtr shape = ToShape(constant[0]);
      const std::string bytes = FromBytes(constant[1]);
      const nb::gil_scoped_release released;
      loaded.constants.push_back(device_->Put(device, shape, {bytes.data(), shape->HostStrides()}));
    }
    Groups groups;
    std::vector<uint32_t> tags;
    Read(part, "tags", tags);
    for (const nb::handle role : part.attr("roles")) {
      loaded.collectives.push_back(ToOperation(role, tags.at(loaded.collectives.size()),
                                               *epochs_->current(), device, groups));
    }
    Read(part, "offered", loaded.offered);
    return loaded;
  }

  Held backend_;
  const std::shared_ptr<Epochs> epochs_;
  const std::shared_ptr<Device> device_;
};

}  // namespace

ShapePtr ToShape(nb::handle tuple) {
  return std::make_shared<Shape>(static_cast<ElementType>(nb::cast<int>(tuple[0])),
                                 nb::cast<Dims>(tuple[1]), nb::cast<Dims>(tuple[2]));
}

std::vector<ShapePtr> ToShapes(nb::handle tuples) {
  std::vector<ShapePtr> shapes;
  for (const nb::handle tuple : tuples) shapes.push_back(ToShape(tuple));
  return shapes;
}

std::unique_ptr<Compiler> MakeCompiler(nb::object backend, std::shared_ptr<Epochs> epochs,
                                       std::shared_ptr<Device> device) {
  return std::make_unique<PythonCompiler>(std::move(backend), std::move(epochs), std::move(device));
}

}  // namespace weft::python
