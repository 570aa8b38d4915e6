#include "runtime/ffi.h"

#include <algorithm>
#include <cstring>

#include "runtime/launch_context.h"
#include "xla/ffi/api/ffi.h"

namespace weft {
namespace {

namespace ffi = xla::ffi;

ffi::Error ToFfi(const Error& error) {
  return ffi::Error(static_cast<ffi::ErrorCode>(error.code()), error.what());
}

// XLA keeps the buffers until the call is over, but their descriptions only until it returns.
class Call {
 public:
  void Read(ffi::RemainingArgs operands, ffi::RemainingRets results, int32_t index) {
    const auto memory = [](const ffi::AnyBuffer& buffer) {
      return MutableBytes(static_cast<std::byte*>(buffer.untyped_data()), buffer.size_bytes());
    };
    inputs_.clear();
    outputs_.clear();
    for (size_t i = 0; i < operands.size(); ++i) {
      inputs_.push_back(memory(*operands.get<ffi::AnyBuffer>(i)));
    }
    for (size_t i = 0; i < results.size(); ++i) {
      PreferHugePages(outputs_.emplace_back(memory(**results.get<ffi::AnyBuffer>(i))));
    }
    if (inputs_.at(0).size() != sizeof(context_) || outputs_.at(0).size() != sizeof(context_)) {
      throw Error(Code::kInvalidArgument, "weft: only weft's compiler may call its collectives");
    }
    std::memcpy(&context_, inputs_[0].data(), sizeof(context_));
    index_ = index;
    std::memcpy(outputs_[0].data(), &context_, sizeof(context_));
  }

  void Run() const {
    if (index_ == LaunchContext::kTicket) {
      std::memcpy(outputs_.at(1).data(), &context_, sizeof(context_));
      return;
    }
    context_->Run(index_, std::span(inputs_).subspan(1), std::span(outputs_).subspan(1));
  }

  void RunAndClearTicket() const {
    Run();
    std::ranges::fill(outputs_[0], std::byte{0});
  }

  void RunUnlessCleared() const {
    if (std::ranges::all_of(inputs_.at(1), [](std::byte each) { return each == std::byte{0}; })) {
      return;
    }
    const auto results = std::span(outputs_).subspan(1);
    const size_t count = inputs_.size() - 2 - results.size();
    context_->Run(index_, std::span(inputs_).last(count > 0 ? count : results.size()), results);
    background().NoteRun(index_);
  }

  Background& background() const { return context_->background(); }

 private:
  std::vector<Bytes> inputs_;
  std::vector<MutableBytes> outputs_;
  LaunchContext* context_ = nullptr;
  int32_t index_ = 0;
};

template <void (Call::*kRun)() const>
ffi::Error RunHere(ffi::RemainingArgs operands, ffi::RemainingRets results, int32_t index) {
  thread_local Call call;
  try {
    call.Read(operands, results, index);
    (call.*kRun)();
    return ffi::Error::Success();
  } catch (...) {
    return ToFfi(CurrentError());
  }
}

ffi::Future RunInBackground(ffi::RemainingArgs operands, ffi::RemainingRets results, int32_t index,
                            int32_t after) {
  ffi::Promise promise;
  ffi::Future future(promise);
  try {
    Call call;
    call.Read(operands, results, index);
    call.background().Submit({index, after, [call] { call.RunAndClearTicket(); },
                              [promise](bool, const std::optional<Error>& error) mutable {
                                error ? promise.SetError(ToFfi(*error)) : promise.SetAvailable();
                              },
                              /*computes=*/true});
  } catch (...) {
    promise.SetError(ToFfi(CurrentError()));
  }
  return future;
}

auto Signature() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<int32_t>("index"); }

XLA_FFI_DEFINE_HANDLER(kHere, RunHere<&Call::Run>, Signature());
XLA_FFI_DEFINE_HANDLER(kInBackground, RunInBackground, Signature().Attr<int32_t>("after"));
XLA_FFI_DEFINE_HANDLER(kWait, RunHere<&Call::RunUnlessCleared>, Signature());
XLA_FFI_DEFINE_HANDLER(
    kUnreachable,
    [](ffi::RemainingArgs, ffi::RemainingRets) {
      return ffi::Error::Internal("weft: a branch that is never taken was taken");
    },
    ffi::Ffi::Bind().RemainingArgs().RemainingRets());

}  // namespace

void* CollectiveHandler() { return reinterpret_cast<void*>(kHere); }
void* BackgroundHandler() { return reinterpret_cast<void*>(kInBackground); }
void* WaitHandler() { return reinterpret_cast<void*>(kWait); }
void* UnreachableHandler() { return reinterpret_cast<void*>(kUnreachable); }

}  // namespace weft
