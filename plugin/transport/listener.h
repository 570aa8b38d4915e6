// Accepts connections, and hands on those that get through admission.
#pragma once

#include <functional>
#include <list>

#include "base/thread.h"
#include "transport/admission.h"

namespace weft {

class Listener {
 public:
  // It holds up every other caller, so it must not wait for a peer.
  using Handler = std::function<void(const Hello&, ConnectionPtr)>;

  // Listens on one port of all `interfaces`, and on a Unix socket named `unix_name` unless that is
  // empty.
  Listener(std::span<const Interface> interfaces, int first_port, int last_port,
           const std::string& unix_name);
  Listener(const std::string& address, int first_port, int last_port, const std::string& unix_name)
      : Listener(std::vector<Interface>{{address}}, first_port, last_port, unix_name) {}
  ~Listener();

  int port() const { return LocalPort(tcp_[0]); }

  // Starts a thread that hands each admitted connection to `handler`. Callers that came earlier
  // have waited in the listen queue.
  void Start(const Security& security, Handler handler);

 private:
  struct Caller {
    Applicant applicant;
    Time deadline;
  };

  void Run();
  void Accept(const Fd& listener, bool is_unix);
  // Returns true when there is no more to do for it.
  bool Serve(Applicant& applicant);

  std::vector<Fd> tcp_;
  Fd unix_;
  Waker stop_;
  Security security_;
  Handler handler_;
  std::list<Caller> callers_;
  Thread thread_;
};

}  // namespace weft
