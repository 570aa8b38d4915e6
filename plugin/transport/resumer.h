// Opens a TCP connection again when it has ended with no word from the peer, as when a NAT or a
// firewall resets it. Either end may call the other. It works on threads of its own, since the
// device that sent the lost bytes may have long gone on to other work.
//
// A process that dies with bytes unread resets its connections too, and its port then refuses calls
// just as a firewall may. A link can leave it to the hub to tell the two apart. For that, each
// process has a lifeline beside its control connection. It carries nothing, so a death always
// closes it in good order, which no firewall does.
#pragma once

#include <map>

#include "base/crew.h"
#include "transport/admission.h"
#include "transport/topology.h"

namespace weft {

// How long it goes on calling.
inline constexpr Duration kResumeLimit = 5s;

class Resumer {
 public:
  // Hears of a connection that its caller has, and that was never admitted here.
  using Orphan = std::function<void(const Hello&, const LinkError&)>;

  Resumer(const Topology& topology, const Security& security, Orphan on_orphan);
  ~Resumer() { Stop(); }

  // Looks after the wire of a connection with `process`, for as long as that wire exists.
  // It holds on to a lifeline's itself.
  void Keep(const std::shared_ptr<Wire>& wire, const Hello& hello, int process, bool calling);

  // Takes a kResume connection from the listener.
  void Answer(ConnectionPtr connection);

  void Stop();

 private:
  struct Kept {
    std::weak_ptr<Wire> wire;
    Hello hello;
    int process;
    bool calling;
    std::atomic<bool> is_mending{false};
  };
  struct Request;
  struct Reply;

  void Watch();
  std::shared_ptr<Wire> LifelineTo(int process);
  void Mend(const Kept& kept, const LinkError& fault);
  // Returns the peer's latest offer, which the next must beat.
  uint64_t Offer(const Kept& kept, Connection& connection, uint64_t beaten);
  void Ask(const Kept& kept, uint64_t question);
  void Consider(Connection& connection);
  void Conclude(const Kept& kept, Connection& connection, const Wire::Progress& mine,
                const Wire::Progress& theirs);
  // With `may_detour`, it takes the first path if the connection's own is closed.
  ConnectionPtr CallPeer(const Kept& kept, bool may_detour, const DeadlineCheck& check_deadline);
  DeadlineCheck Limit(Duration limit) const;

  const Topology& topology_;
  const Security security_;
  const Orphan on_orphan_;
  std::atomic<bool> has_warned_{false}, has_warned_of_detour_{false};
  std::atomic<bool> stopping_{false};

  std::mutex mutex_;
  std::shared_ptr<Waker> waker_;                    // Null until there is something to look after.
  std::map<int, std::shared_ptr<Wire>> lifelines_;  // By process.
  std::map<Nonce, std::shared_ptr<Kept>> kept_;
  Crew crew_{"weft-resume"};
};

}  // namespace weft
