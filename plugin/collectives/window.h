// Lets the other devices of this process read and write a device's buffer during a collective, and
// keeps them from it once the device has left, even by an error.
#pragma once

#include <atomic>
#include <span>
#include <thread>

namespace weft {

// It has its cache lines to itself, since visitors write to it.
class alignas(128) Window {
 public:
  // What a visitor needs. It is good only for one opening.
  struct Ticket {
    Window* window;
    uint64_t number;
    std::byte* data;
    bool operator==(const Ticket&) const = default;
  };

  class Opening {
   public:
    Opening(Window& window, std::byte* data) : ticket_{&window, ++window.number_, data} {}
    Opening(const Opening&) = delete;
    ~Opening() {
      ++ticket_.window->number_;
      while (ticket_.window->visitors_ > 0) std::this_thread::yield();
    }

    const Ticket& ticket() const { return ticket_; }

   private:
    const Ticket ticket_;
  };

  // A visitor must wait for nothing, since the owners may be waiting for it.
  class Visit {
   public:
    explicit Visit(std::span<const Ticket> tickets) : tickets_(tickets) {
      for (const Ticket& each : tickets_) {
        ++each.window->visitors_;
        are_open_ &= each.window->number_ == each.number;
      }
    }
    Visit(const Visit&) = delete;
    ~Visit() {
      for (const Ticket& each : tickets_) --each.window->visitors_;
    }

    explicit operator bool() const { return are_open_; }

   private:
    const std::span<const Ticket> tickets_;
    bool are_open_ = true;
  };

 private:
  std::atomic<uint64_t> number_{0};
  std::atomic<int> visitors_{0};
};

}  // namespace weft
