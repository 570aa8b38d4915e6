// Stands in front of a port, as a faulty or hostile network does.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "transport/socket.h"

namespace weft::test {

class Relay {
 public:
  using Buffer = std::vector<std::byte>;

  // One direction of one connection. Connections count from 0.
  struct Flow {
    int connection;
    bool from_caller;
    auto operator<=>(const Flow&) const = default;
  };
  // May change `bytes`, which have come after `offset` others.
  using Meddler = std::function<void(Flow, size_t offset, Buffer& bytes)>;

  Relay(std::string address, int port);
  ~Relay();

  int port() const { return port_; }
  void Meddle(Meddler meddler);
  // All that has come, as it came.
  Buffer Seen(Flow flow);
  int connections();

  // Resets both sides of a connection, or of all. What the relay holds is lost.
  void Reset(int connection = -1);
  // Its port refuses connections from now on.
  void Close();

 private:
  struct Half {
    Flow flow;
    std::shared_ptr<Fd> from, to;
    Buffer waiting{};
    bool ended = false;
  };

  void Run();
  void Pass(Half& half);

  const std::string address_;
  const int target_;
  Fd listener_;
  const int port_;
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  Meddler meddler_;
  std::list<Half> halves_;
  std::map<Flow, Buffer> seen_;
  int connections_ = 0;
  std::thread thread_;
};

}  // namespace weft::test
