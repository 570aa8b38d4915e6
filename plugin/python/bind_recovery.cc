#include "job/vote.h"
#include "python/bindings.h"

namespace weft::python {
namespace {

// Returns nothing if it fails. Signal handlers run during a long wait, and one that raises ends it.
std::optional<bool> VoteInterruptibly(Vote& vote, bool flag) {
  std::optional<nb::python_error> raised;
  std::optional<bool> result;
  {
    const nb::gil_scoped_release released;
    const WaitCheck check([&] {
      const nb::gil_scoped_acquire acquired;
      if (PyErr_CheckSignals() == 0) return;
      raised.emplace();
      throw Error(Code::kCancelled, "it was interrupted");
    });
    Attempt([&] { result = vote.Any(flag); });
  }
  if (raised) throw *raised;
  return result;
}

}  // namespace

void BindRecovery(nb::module_& module, nb::class_<NodeHandle>& node) {
  node.def_static("answering",
                  [](Endpoint& endpoint, const nb::bytes& keys) {
                    return NodeHandle{std::make_shared<Epochs>(std::move(endpoint.listener),
                                                               ToOptions(endpoint, keys).security)};
                  })
      .def(
          "begin_epoch",
          [](const NodeHandle& self, uint32_t epoch, std::vector<Process> processes, int index,
             const Endpoint& endpoint, const nb::bytes& keys, std::optional<Transport> forced,
             Duration timeout) {
            const Fabric::Options options = ToOptions(endpoint, keys, forced);
            const nb::gil_scoped_release released;
            self.epochs->Begin(std::make_shared<Node>(Topology(std::move(processes), index, epoch),
                                                      nullptr, options, timeout));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def(
          "call_hub", [](const NodeHandle& self) { self.node()->CallHub(); }, WithoutGil())
      .def("lose", [](const NodeHandle& self, int process,
                      const std::string& cause) { self.node()->membership().Lose(process, cause); })
      .def("note_finished",
           [](const NodeHandle& self, int process) {
             self.node()->membership().Learn(notice::Left{process});
           })
      .def("end_epoch",
           [](const NodeHandle& self, const std::string& cause) {
             self.node()->membership().Learn(notice::Failure{Code::kAborted, cause});
           })
      .def("take_failed_launch", [](const NodeHandle& self) -> nb::object {
        const std::optional<std::string> text = self.node()->TakeFailedLaunch();
        if (!text) return nb::none();
        return nb::steal(PyUnicode_DecodeUTF8(text->data(), text->size(), "replace"));
      });

  nb::class_<Vote>(module, "Vote")
      .def("__init__",
           [](Vote* self, const NodeHandle& node, std::vector<int> devices, uint64_t id,
              int device) { new (self) Vote(node.epochs, {std::move(devices), id}, device); })
      .def("any", &VoteInterruptibly);
}

}  // namespace weft::python
