// libibverbs, loaded at run time so that one build works with or without it.
#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <memory>

#include "transport/rdma.h"

namespace weft::rdma {

// The calls of the data path are not here: they are inline, and go through the device's context.
// clang-format off
#define WEFT_VERBS(X)                                                                           \
  X(ack_cq_events) X(alloc_pd) X(close_device) X(create_comp_channel) X(create_cq) X(create_qp) \
  X(dealloc_pd) X(dereg_mr) X(destroy_comp_channel) X(destroy_cq) X(destroy_qp) X(fork_init)    \
  X(free_device_list) X(get_cq_event) X(get_device_list) X(modify_qp) X(open_device)            \
  X(query_device) X(query_gid) X(query_pkey) X(query_port) X(query_qp) X(reg_mr) X(wc_status_str)
// clang-format on

struct Library {
#define WEFT_DECLARE(name) decltype(&::ibv_##name) name;
  WEFT_VERBS(WEFT_DECLARE)
#undef WEFT_DECLARE
};

// Throws RdmaUnavailable if the library is missing.
const Library& Verbs();

struct Release {
  void operator()(ibv_device** list) const { Verbs().free_device_list(list); }
  void operator()(ibv_context* context) const { Verbs().close_device(context); }
  void operator()(ibv_pd* domain) const { Verbs().dealloc_pd(domain); }
  void operator()(ibv_mr* region) const { Verbs().dereg_mr(region); }
  void operator()(ibv_comp_channel* channel) const { Verbs().destroy_comp_channel(channel); }
  void operator()(ibv_cq* queue) const { Verbs().destroy_cq(queue); }
  void operator()(ibv_qp* pair) const { Verbs().destroy_qp(pair); }
};

template <typename T>
using Handle = std::unique_ptr<T, Release>;

// Throws RdmaUnavailable: "cannot <action>: <reason>", with the remedy where there is one.
[[noreturn]] void ThrowCannot(const char* action, int error);

// Owns the result of a call that returns null and sets errno when it fails.
template <typename T>
Handle<T> Own(T* result, const char* action) {
  if (result == nullptr) ThrowCannot(action, errno);
  return Handle<T>(result);
}

// The soft RLIMIT_MEMLOCK, and a sentence that gives it and says how to raise it.
size_t LockedMemoryLimit();
std::string LockedMemoryAdvice();

}  // namespace weft::rdma
