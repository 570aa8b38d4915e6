#include "transport/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <thread>

#include "transport/link.h"

namespace weft {
namespace {

constexpr int kFlags = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr int kPollMs = 100;
constexpr int kPortsToTry = 64;

struct Address {
  sockaddr_storage storage{};
  socklen_t size = 0;
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
};

Address ParseAddress(const std::string& text, int port) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(text.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    throw Error(Code::kInvalidArgument, "'", text, "' is not an IP address");
  }
  Address address;
  std::memcpy(&address.storage, found->ai_addr, address.size = found->ai_addrlen);
  freeaddrinfo(found);
  return address;
}

Address AbstractAddress(const std::string& name) {
  Address address;
  auto& un = reinterpret_cast<sockaddr_un&>(address.storage);
  un.sun_family = AF_UNIX;
  const size_t length = name.copy(un.sun_path + 1, sizeof(un.sun_path) - 1);
  address.size = offsetof(sockaddr_un, sun_path) + 1 + length;
  return address;
}

void SetOption(const Fd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

// Before Linux 5.7 only root may choose a device, and the routing table then does.
bool Bind(const Fd& socket, const Interface& interface, const Address& address) {
  if (const std::string& device = interface.device; !device.empty()) {
    setsockopt(socket.get(), SOL_SOCKET, SO_BINDTODEVICE, device.data(), device.size());
  }
  return bind(socket.get(), address.get(), address.size) == 0;
}

Fd ListenIfFree(const Interface& interface, int port) {
  const Address address = ParseAddress(interface.address, port);
  Fd listener(socket(address.get()->sa_family, kFlags, 0), "a socket");
  SetOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  if (Bind(listener, interface, address) && listen(listener.get(), SOMAXCONN) == 0) return listener;
  if (errno == EADDRINUSE) return {};
  throw Error(Code::kUnavailable, "cannot listen on ", JoinHostPort(interface.address, port), ": ",
              ErrnoText(errno), ". Check WEFT_INTERFACE and WEFT_PORTS.");
}

void Await(const Fd& socket, short events, const DeadlineCheck& check_deadline) {
  pollfd entry{socket.get(), events, 0};
  do {
    check_deadline();
  } while (poll(&entry, 1, kPollMs) <= 0);
}

[[noreturn]] void ThrowSilent() {
  throw LinkError(LinkError::Kind::kSilent, "has not answered on the network for ",
                  WholeSeconds(kSilenceLimit), " s");
}

[[noreturn]] void ThrowErrno(const char* what, int number) {
  using enum LinkError::Kind;
  throw LinkError(number == ECONNREFUSED ? kRefused : kUnreachable, what, " (", ErrnoText(number),
                  ")");
}

bool IsReset(int number) {
  return number == ECONNRESET || number == EPIPE || number == ECONNABORTED;
}

[[noreturn]] void ThrowEnded(int number) {
  if (IsReset(number)) throw LinkError::Reset();
  if (number == ETIMEDOUT) ThrowSilent();
  ThrowErrno("cannot be reached any more", number);
}

// Turns the result of a send or receive into a count of bytes.
size_t Transferred(ssize_t result) {
  if (result > 0) return result;
  if (result == 0) throw LinkError::Closed();
  if (errno == EAGAIN || errno == EINTR) return 0;
  ThrowEnded(errno);
}

// A one-byte message with room for one file descriptor.
struct FdMessage {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{nullptr, 0, &data, 1, control, sizeof(control), 0};
};

}  // namespace

DeadlineCheck GiveUpAfter(Duration limit) {
  return [limit, deadline = Clock::now() + limit] {
    if (Clock::now() > deadline)
      throw LinkError(LinkError::Kind::kTimedOut, "gave no answer in ", WholeSeconds(limit), " s");
  };
}

std::string JoinHostPort(const std::string& address, int port) {
  return address.find(':') == std::string::npos ? Cat(address, ":", port)
                                                : Cat("[", address, "]:", port);
}

std::vector<Fd> ListenTcp(std::span<const Interface> interfaces, int first_port, int last_port) {
  // The port that the kernel picks for one address may be taken on another.
  const int tries = first_port == 0 ? kPortsToTry : last_port - first_port + 1;
  for (int i = 0; i < tries; ++i) {
    std::vector<Fd> listeners;
    int port = first_port == 0 ? 0 : first_port + i;
    for (const Interface& interface : interfaces) {
      Fd listener = ListenIfFree(interface, port);
      if (!listener) break;
      port = LocalPort(listeners.emplace_back(std::move(listener)));
    }
    if (listeners.size() == interfaces.size()) return listeners;
  }
  throw Error(Code::kUnavailable, "every port from ", first_port, " to ", last_port, " on ",
              interfaces[0].address, interfaces.size() > 1 ? " or another of WEFT_INTERFACE" : "",
              " is in use. Widen WEFT_PORTS: each process needs one port, and process 0 two.");
}

Fd ListenTcp(const std::string& address, int first_port, int last_port) {
  const Interface interface{address};
  return std::move(ListenTcp({&interface, 1}, first_port, last_port)[0]);
}

int LocalPort(const Fd& socket) {
  sockaddr_in6 address{};  // sockaddr_in has its port at the same offset.
  socklen_t size = sizeof(address);
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

Fd ConnectTcp(const std::string& text, int port, const DeadlineCheck& check_deadline,
              const Interface& from) {
  const Address address = ParseAddress(text, port);
  Fd connection(socket(address.get()->sa_family, kFlags, 0), "a socket");
  if (!from.address.empty()) {
    SetOption(connection, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    if (!Bind(connection, from, ParseAddress(from.address, 0))) {
      ThrowErrno("cannot be called from this interface", errno);
    }
  }
  int error = connect(connection.get(), address.get(), address.size) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    Await(connection, POLLOUT, check_deadline);
    socklen_t size = sizeof(error);
    getsockopt(connection.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  }
  // One that was made and then reset fails at its first use, as if that had come a moment later.
  if (error != 0 && !IsReset(error)) ThrowErrno("did not accept a connection", error);
  TuneTcp(connection);
  return connection;
}

void TuneTcp(const Fd& socket) {
  constexpr int kProbeSeconds = 5;
  SetOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPIDLE, kProbeSeconds);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPINTVL, kProbeSeconds);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPCNT, WholeSeconds(kSilenceLimit) / kProbeSeconds - 1);
}

void LimitUnsent(const Fd& socket, int size) {
  SetOption(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, size);
}

// Keep-alive covers only idle connections. TCP_USER_TIMEOUT would cover the rest, but it also ends
// a connection whose reader is merely slow, so look for unanswered retransmissions instead.
void CheckNotSilent(const Fd& socket) {
  tcp_info info{};
  socklen_t size = sizeof(info);
  if (getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return;
  const std::chrono::milliseconds quiet(
      std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv));
  if ((info.tcpi_retransmits > 1 || info.tcpi_probes > 1) && quiet > kSilenceLimit) ThrowSilent();
}

void CheckNotReset(const Fd& socket) {
  pollfd entry{socket.get(), 0, 0};
  if (poll(&entry, 1, 0) <= 0) return;
  int error = 0;
  socklen_t size = sizeof(error);
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  ThrowEnded(error != 0 ? error : ECONNRESET);
}

bool IsClosedByPeer(const Fd& socket) {
  pollfd entry{socket.get(), POLLRDHUP, 0};
  return poll(&entry, 1, 0) > 0 && entry.revents == POLLRDHUP;
}

uint64_t Unacknowledged(const Fd& socket) {
  int size = 0;
  return ioctl(socket.get(), TIOCOUTQ, &size) == 0 ? size : UINT64_MAX;
}

Fd ListenUnix(const std::string& name) {
  const Address address = AbstractAddress(name);
  Fd listener(socket(AF_UNIX, kFlags, 0), "a socket");
  if (bind(listener.get(), address.get(), address.size) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    throw Error(Code::kUnavailable, "cannot listen on a Unix socket: ", ErrnoText(errno));
  }
  return listener;
}

Fd ConnectUnix(const std::string& name, const DeadlineCheck& check_deadline) {
  const Address address = AbstractAddress(name);
  Fd connection(socket(AF_UNIX, kFlags, 0), "a socket");
  while (connect(connection.get(), address.get(), address.size) != 0) {
    if (errno != EAGAIN) ThrowErrno("did not accept a connection", errno);
    check_deadline();
    std::this_thread::sleep_for(1ms);
  }
  return connection;
}

std::pair<Fd, Fd> SocketPair() {
  int ends[2] = {-1, -1};
  socketpair(AF_UNIX, kFlags, 0, ends);
  return {Fd(ends[0], "a socket pair"), Fd(ends[1], "a socket pair")};
}

bool PeerIsSameUser(const Fd& unix_socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(unix_socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

void SendFd(const Fd& unix_socket, const Fd& fd) {
  FdMessage message;
  cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(sizeof(int));
  const int number = fd.get();
  std::memcpy(CMSG_DATA(control), &number, sizeof(number));
  if (Transferred(sendmsg(unix_socket.get(), &message.header, MSG_NOSIGNAL)) == 0) {
    throw LinkError(LinkError::Kind::kOther, "did not take its shared memory");
  }
}

Fd ReceiveFd(const Fd& unix_socket, const DeadlineCheck& check_deadline) {
  FdMessage message;
  do {
    Await(unix_socket, POLLIN, check_deadline);
  } while (Transferred(recvmsg(unix_socket.get(), &message.header, MSG_CMSG_CLOEXEC)) == 0);
  int number = -1;
  errno = EMFILE;  // The kernel drops a descriptor that this process has no room for.
  const cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  if (control != nullptr && control->cmsg_type == SCM_RIGHTS) {
    std::memcpy(&number, CMSG_DATA(control), sizeof(number));
  }
  return Fd(number, "shared memory");
}

size_t SendSome(const Fd& socket, std::span<const Bytes> parts) {
  iovec pieces[16];
  msghdr message{};
  message.msg_iov = pieces;
  for (const Bytes part : parts.first(std::min(parts.size(), std::size(pieces)))) {
    if (part.empty()) continue;
    pieces[message.msg_iovlen++] = {const_cast<std::byte*>(part.data()), part.size()};
  }
  return message.msg_iovlen == 0 ? 0 : Transferred(sendmsg(socket.get(), &message, MSG_NOSIGNAL));
}

size_t ReceiveSome(const Fd& socket, MutableBytes first, MutableBytes second) {
  if (second.empty()) {
    return first.empty() ? 0 : Transferred(recv(socket.get(), first.data(), first.size(), 0));
  }
  iovec pieces[] = {{first.data(), first.size()}, {second.data(), second.size()}};
  msghdr message{};
  message.msg_iov = pieces;
  message.msg_iovlen = 2;
  return Transferred(recvmsg(socket.get(), &message, 0));
}

}  // namespace weft
