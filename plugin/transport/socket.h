// Non-blocking stream sockets, and the few blocking steps that set a connection up.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "base/types.h"
#include "transport/fd.h"

namespace weft {

// Called several times a second while a step blocks. It ends the wait by throwing.
using DeadlineCheck = std::function<void()>;

// Throws LinkError once `limit` has passed from now.
DeadlineCheck GiveUpAfter(Duration limit);

// A host that acknowledges nothing for this long is taken to be gone.
inline constexpr Duration kSilenceLimit = 45s;

// "10.0.0.7:41822" or "[fd00::7]:41822".
std::string JoinHostPort(const std::string& address, int port);

// One of this host's numeric addresses.
struct Interface {
  std::string address;
  // If set, packets go through this network device whatever the routing table says.
  std::string device{};
};

// Listens on each, on the first port in [first_port, last_port] that is free on all; 0 is any.
std::vector<Fd> ListenTcp(std::span<const Interface> interfaces, int first_port, int last_port);
Fd ListenTcp(const std::string& address, int first_port, int last_port);
int LocalPort(const Fd& socket);
// With no address in `from`, the routing table chooses.
Fd ConnectTcp(const std::string& address, int port, const DeadlineCheck& check_deadline,
              const Interface& from = {});
// Sets the options of a connected TCP socket: no delay, and keep-alive probes.
void TuneTcp(const Fd& socket);
// Has it take no more while `size` bytes have yet to leave this host.
void LimitUnsent(const Fd& socket, int size);
// Throws LinkError if the other host has acknowledged nothing for kSilenceLimit.
void CheckNotSilent(const Fd& socket);
// Throws LinkError if the kernel has given the connection up.
void CheckNotReset(const Fd& socket);
// Whether the other end has closed it in good order, as a kernel does for a process that dies.
bool IsClosedByPeer(const Fd& socket);
// How many of the bytes sent the other host has yet to acknowledge.
uint64_t Unacknowledged(const Fd& socket);

// Unix sockets have abstract names, so nothing is left on disk when a process is killed.
Fd ListenUnix(const std::string& name);
Fd ConnectUnix(const std::string& name, const DeadlineCheck& check_deadline);
std::pair<Fd, Fd> SocketPair();
bool PeerIsSameUser(const Fd& unix_socket);
void SendFd(const Fd& unix_socket, const Fd& fd);
Fd ReceiveFd(const Fd& unix_socket, const DeadlineCheck& check_deadline);

// These return 0 when the call would block, and throw LinkError when the connection has ended.
size_t SendSome(const Fd& socket, std::span<const Bytes> parts);
size_t ReceiveSome(const Fd& socket, MutableBytes first, MutableBytes second = {});

}  // namespace weft
