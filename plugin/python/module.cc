// jax_plugins.weft._native. Its Python signatures are in _native.pyi.
#include "base/log.h"
#include "pjrt/api.h"
#include "pjrt/opening.h"
#include "python/bindings.h"

namespace weft {
namespace nb = nanobind;

namespace {

struct ClientHandle {
  std::shared_ptr<Client> client;
};

class PythonHost final : public Host {
 public:
  explicit PythonHost(nb::object backend) : backend_(std::move(backend)) {}

  bool Block(const std::function<bool(Duration)>& wait) override {
    return python::BlockInterruptibly(wait);
  }
  void RaiseInCaller(const std::string& text) override { python::RaiseInMainThread(text); }
  void Release() override {
    if (!Py_IsInitialized()) return;
    // The garbage collector may be running on one of the threads that are to be ended.
    const bool now = Queue::Current() == nullptr;
    python::CallPython([&] { return backend_.get().attr("release")(now).is_none(); });
  }

 private:
  python::Held backend_;
};

// Also makes sure that the bindings exist when the library was opened as a plain PJRT plugin.
nb::module_ ImportHost() { return nb::module_::import_("jax_plugins.weft.job.backend"); }

}  // namespace

NewClient CreateClient(const Attributes& options, const KeyValueStore& store) {
  return python::WithGil([&] {
    const nb::module_ host = ImportHost();
    const nb::object backend = host.attr("Backend")(
        options, store.get ? nb::cast(store, nb::rv_policy::copy) : nb::none());
    const auto topology = [held = std::make_shared<python::Held>(backend)] {
      return python::CallPython(
          [&] { return nb::cast<std::string>(held->get().attr("drivers_topology")()); });
    };
    return NewClient{nb::cast<ClientHandle>(backend.attr("client")).client,
                     nb::cast<std::string>(backend.attr("platform")), topology};
  });
}

Attributes CompilerVersions() {
  return python::WithGil(
      [] { return nb::cast<Attributes>(ImportHost().attr("compiler_versions")()); });
}

}  // namespace weft

NB_MODULE(_native, module) {
  using namespace weft;
  using python::WithoutGil;
  // The last client lives until the process ends.
  nb::set_leak_warnings(false);

  module.def("api", [] { return nb::capsule(GetPjrtApi(), "pjrt_c_api"); });
  module.def("set_log_level", [](int level) { SetLogLevel(static_cast<LogLevel>(level)); });
  module.def("set_in_callback", &SetInCallback);
  module.def("stands_in_for_main_thread", &python::StandsInForMainThread);
  module.def("printed_dumps", &python::PrintedDumps);
  module.def("stop_janitor", &python::StopJanitor, WithoutGil());
  module.attr("FORK_ADVICE") = kForkAdvice;
  nb::class_<python::DeviceHandle>(module, "Device");
  nb::class_<python::ExecutableHandle>(module, "Executable");
  python::BindBuiltin(module);
  python::BindNode(module);
  python::BindStatus(module);
  python::BindStacks(module);
  python::BindCollectives(module);
  python::BindVendor(module);

  nb::class_<KeyValueStore>(module, "Store")
      .def(
          "get",
          [](const KeyValueStore& store, const std::string& key, int timeout_ms) {
            return store.get(key, timeout_ms);
          },
          WithoutGil())
      .def(
          "put",
          [](const KeyValueStore& store, const std::string& key, const std::string& value) {
            store.put(key, value);
          },
          WithoutGil());

  nb::class_<ClientHandle>(module, "Client")
      .def("__init__",
           [](ClientHandle* self, const python::NodeHandle& node,
              const python::DeviceHandle& device, nb::object backend,
              const std::vector<std::pair<std::string, Attributes>>& devices, std::string version) {
             std::vector<DeviceInfo> infos;
             for (const auto& [kind, attributes] : devices) infos.push_back({kind, attributes});
             python::StartJanitor();
             new (self) ClientHandle{std::make_shared<Client>(
                 node.epochs, device.device,
                 python::MakeCompiler(backend, node.epochs, device.device),
                 std::make_unique<PythonHost>(backend), std::move(infos), std::move(version))};
           })
      .def(
          "drain",
          [](const ClientHandle& self, Duration limit) { return self.client->Drain(limit); },
          WithoutGil())
      .def(
          "settle",
          [](const ClientHandle& self, Duration limit) { return self.client->Settle(limit); },
          WithoutGil())
      .def("stop", [](const ClientHandle& self) { self.client->Stop(); }, WithoutGil());
}
