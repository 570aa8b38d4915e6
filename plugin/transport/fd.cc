#include "transport/fd.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <unordered_set>

#include "base/error.h"

namespace weft {
namespace {

struct OpenFds {
  std::mutex mutex;
  std::unordered_set<int> fds;
};

OpenFds& Registry();

void DetachInChild() {
  const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
  if (null >= 0) {
    for (const int fd : Registry().fds) dup3(null, fd, O_CLOEXEC);
    close(null);
  }
  Registry().mutex.unlock();
}

OpenFds& Registry() {
  static OpenFds* const registry = [] {
    pthread_atfork([] { Registry().mutex.lock(); }, [] { Registry().mutex.unlock(); },
                   DetachInChild);
    return new OpenFds;
  }();
  return *registry;
}

}  // namespace

Fd::Fd(int fd, const char* what) : fd_(fd) {
  if (fd < 0) throw Error(Code::kResourceExhausted, "cannot create ", what, ": ", ErrnoText(errno));
  std::lock_guard lock(Registry().mutex);
  Registry().fds.insert(fd);
}

Fd::~Fd() {
  if (fd_ < 0) return;
  std::lock_guard lock(Registry().mutex);
  Registry().fds.erase(fd_);
  close(fd_);
}

Waker::Waker() : event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "an eventfd") {}

void Waker::Wake() const { eventfd_write(fd(), 1); }

void Waker::Clear() const {
  eventfd_t count;
  eventfd_read(fd(), &count);
}

}  // namespace weft
