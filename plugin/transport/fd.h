#pragma once

#include <utility>

namespace weft {

// Owns a file descriptor. A forked child (a data loader's worker, say) gets /dev/null in its place:
// otherwise it would hold the parent's connections open and hide the parent's death from its peers.
class Fd {
 public:
  Fd() = default;
  // Takes the result of a system call. If that is negative, throws an Error that names `what`.
  Fd(int fd, const char* what);
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Wakes a thread that sleeps in poll() on fd().
class Waker {
 public:
  Waker();

  int fd() const { return event_.get(); }
  void Wake() const;
  void Clear() const;

 private:
  Fd event_;
};

}  // namespace weft
