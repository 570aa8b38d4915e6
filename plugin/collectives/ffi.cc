#include "collectives/ffi.h"

#include <sys/mman.h>

#include "xla/ffi/api/ffi.h"

namespace weft {
namespace {

namespace ffi = xla::ffi;

// A large result is often fresh memory, whose page faults would take longer than the collective.
void PreferHugePages(MutableBytes memory) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (memory.size() < 2 * kHugePage) return;
  const size_t skip = -reinterpret_cast<uintptr_t>(memory.data()) % kHugePage;
  madvise(memory.data() + skip, (memory.size() - skip) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

ffi::Error Call(ffi::RemainingArgs operands, ffi::RemainingRets results, int32_t index) {
  thread_local std::vector<Bytes> inputs;
  thread_local std::vector<MutableBytes> outputs;
  const auto memory = [](const ffi::AnyBuffer& buffer) {
    return MutableBytes(static_cast<std::byte*>(buffer.untyped_data()), buffer.size_bytes());
  };
  try {
    inputs.clear();
    outputs.clear();
    for (size_t i = 0; i < operands.size(); ++i) {
      inputs.push_back(memory(*operands.get<ffi::AnyBuffer>(i)));
    }
    for (size_t i = 0; i < results.size(); ++i) {
      PreferHugePages(outputs.emplace_back(memory(**results.get<ffi::AnyBuffer>(i))));
    }
    const CollectiveTable* table;
    if (inputs.at(0).size() != sizeof(table) || outputs.at(0).size() != sizeof(table)) {
      throw Error(Code::kInvalidArgument, "weft: only weft's compiler may call its collectives");
    }
    std::memcpy(&table, inputs[0].data(), sizeof(table));
    std::memcpy(outputs[0].data(), &table, sizeof(table));
    table->rank->Run(table->operations.at(index), std::span(inputs).subspan(1),
                     std::span(outputs).subspan(1));
    return ffi::Error::Success();
  } catch (...) {
    const Error error = CurrentError();
    return ffi::Error(static_cast<ffi::ErrorCode>(error.code()), error.what());
  }
}

XLA_FFI_DEFINE_HANDLER(kHandler, Call,
                       ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<int32_t>("index"));

}  // namespace

void* CollectiveHandler() { return reinterpret_cast<void*>(kHandler); }

}  // namespace weft
