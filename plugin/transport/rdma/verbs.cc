#include "transport/rdma/verbs.h"

#include <dlfcn.h>
#include <sys/resource.h>

namespace weft::rdma {
namespace {

[[noreturn]] void ThrowNoLibrary() {
  const char* why = dlerror();
  throw RdmaUnavailable("cannot load libibverbs (", why != nullptr ? why : "no reason given",
                        "). Install libibverbs1 and ibverbs-providers on Debian and Ubuntu, or "
                        "libibverbs on Fedora and RHEL.");
}

Library Load() {
  // Never closed: the providers that it loads can't be unloaded.
  void* const handle = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) ThrowNoLibrary();
  Library library;
#define WEFT_RESOLVE(name)                                                              \
  library.name = reinterpret_cast<decltype(library.name)>(dlsym(handle, "ibv_" #name)); \
  if (library.name == nullptr) ThrowNoLibrary();
  WEFT_VERBS(WEFT_RESOLVE)
#undef WEFT_RESOLVE
  // Before Linux 5.12, a fork would take registered pages away from the adapter. This fails only
  // if another library has already registered memory, and then that library has decided.
  library.fork_init();
  return library;
}

}  // namespace

const Library& Verbs() {
  static const Library library = Load();
  return library;
}

void ThrowCannot(const char* action, int error) {
  // An adapter's queues are locked memory too.
  const bool at_limit = error == ENOMEM && LockedMemoryLimit() != SIZE_MAX;
  throw RdmaUnavailable("cannot ", action, ": ", ErrnoText(error), ".",
                        at_limit ? " " + LockedMemoryAdvice() : "");
}

size_t LockedMemoryLimit() {
  rlimit limit{};
  const bool limited = getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  return limited ? limit.rlim_cur : SIZE_MAX;
}

std::string LockedMemoryAdvice() {
  return Cat("The limit on locked memory is ", LockedMemoryLimit(),
             " bytes. Raise it with `ulimit -l unlimited`, or `--ulimit memlock=-1` in Docker.");
}

}  // namespace weft::rdma
