// Accepts and makes connections, and lets through only those that know the job's keys.
#pragma once

#include <array>
#include <functional>
#include <thread>
#include <vector>

#include "transport/fd.h"
#include "transport/link.h"
#include "transport/socket.h"

namespace weft {

// Peers whose number differs are refused when they join. Raise it with any change to a frame, to
// shared memory's layout, or to the bytes that an algorithm sends: frames don't name the algorithm.
inline constexpr uint16_t kProtocolVersion = 6;

// Two values derived from the job's secret: the caller shows one and is answered with the other.
struct Keys {
  using Key = std::array<std::byte, 32>;
  Key call{};
  Key answer{};
};

enum class Purpose : uint8_t { kLink, kControl, kStatus };

// The first bytes on every connection.
struct Hello {
  uint32_t magic = 0x74666577;  // "weft"
  uint16_t version = kProtocolVersion;
  Purpose purpose = Purpose::kLink;
  Transport transport = Transport::kTcp;
  int16_t from = 0;  // A device, or for kControl a process.
  int16_t to = 0;
  uint32_t epoch = 0;  // The membership that the call belongs to.
  int32_t lane = 0;
  Keys::Key key{};
};
static_assert(sizeof(Hello) == 52);

// Calls `connect`, says `hello`, and checks the answer. Throws LinkError.
Fd Call(const std::function<Fd()>& connect, Hello hello, const Keys& keys,
        const DeadlineCheck& check_deadline);

class Listener {
 public:
  using Handler = std::function<void(const Hello&, Fd)>;

  // Listens on `address`, and on a Unix socket named `unix_name` unless that is empty.
  Listener(const std::string& address, int first_port, int last_port, const std::string& unix_name);
  ~Listener();

  int port() const { return LocalPort(tcp_); }

  // Starts a thread that hands each authenticated connection to `handler`. Callers that came
  // earlier have waited in the listen queue.
  void Start(const Keys& keys, Handler handler);

 private:
  struct Caller {
    Fd socket;
    bool is_unix;
    Time deadline;
    Hello hello;
    size_t received = 0;
  };

  void Run();
  void Accept(const Fd& listener, bool is_unix);
  // Reads more of the caller's hello. Returns true when there is no more to do for it.
  bool Listen(Caller& caller);

  Fd tcp_;
  Fd unix_;
  Waker stop_;
  Keys keys_;
  Handler handler_;
  std::vector<Caller> callers_;
  std::thread thread_;
};

}  // namespace weft
