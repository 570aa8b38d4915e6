#include "transport/listener.h"

#include <sys/socket.h>

#include <cerrno>

#include "base/log.h"
#include "base/thread.h"

namespace weft {
namespace {

// Callers are dropped after this long, or sooner, oldest first, when there are too many.
constexpr Duration kHelloLimit = 30s;
constexpr size_t kMostStrangers = 128;
// Every process of the largest job may call the hub at once.
constexpr size_t kMostCallers = 8192 + kMostStrangers;

}  // namespace

Listener::Listener(std::span<const Interface> interfaces, int first_port, int last_port,
                   const std::string& unix_name)
    : tcp_(ListenTcp(interfaces, first_port, last_port)),
      unix_(unix_name.empty() ? Fd() : ListenUnix(unix_name)) {}

Listener::~Listener() {
  stop_.Wake();
  if (thread_.joinable()) thread_.join();
}

void Listener::Start(const Security& security, Handler handler) {
  security_ = security;
  handler_ = std::move(handler);
  thread_ = StartThread("weft-accept", [this] { Run(); });
}

void Listener::Run() {
  std::vector<pollfd> fds;
  for (;;) {
    fds = {{stop_.fd(), POLLIN, 0}, {unix_.get(), POLLIN, 0}};
    for (const Fd& socket : tcp_) fds.push_back({socket.get(), POLLIN, 0});
    for (const Caller& caller : callers_) fds.push_back(caller.applicant.Watch());
    poll(fds.data(), fds.size(), callers_.empty() ? -1 : 1000);
    if (fds[0].revents != 0) return;
    auto caller = callers_.begin();
    for (const pollfd& entry : std::span(fds).subspan(2 + tcp_.size())) {
      const bool done =
          (entry.revents != 0 && Serve(caller->applicant)) || Clock::now() > caller->deadline;
      caller = done ? callers_.erase(caller) : std::next(caller);
    }
    try {
      for (size_t i = 0; i < tcp_.size(); ++i) {
        if (fds[2 + i].revents != 0) Accept(tcp_[i], false);
      }
      if (fds[1].revents != 0) Accept(unix_, true);
    } catch (...) {
      Log(LogLevel::kWarning, "cannot accept a peer's connection: ", CurrentError().what());
    }
  }
}

void Listener::Accept(const Fd& listener, bool is_unix) {
  const int fd = accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (fd < 0) {
    if (errno == EMFILE || errno == ENFILE) {
      Log(LogLevel::kWarning, "cannot accept a peer's connection: ", ErrnoText(errno));
      callers_.clear();
      std::this_thread::sleep_for(1s);
    }
    return;
  }
  Fd socket(fd, "a socket");
  if (is_unix && !PeerIsSameUser(socket)) return;
  if (!is_unix) TuneTcp(socket);
  const auto is_stranger = [](const Caller& caller) { return !caller.applicant.is_plausible(); };
  if (std::ranges::count_if(callers_, is_stranger) >= static_cast<int>(kMostStrangers)) {
    callers_.erase(std::ranges::find_if(callers_, is_stranger));
  }
  if (callers_.size() == kMostCallers) callers_.pop_front();
  callers_.push_back({{std::move(socket), is_unix, security_}, Clock::now() + kHelloLimit});
}

bool Listener::Serve(Applicant& applicant) {
  try {
    if (!applicant.Advance()) return false;
    handler_(applicant.hello(), applicant.Take());
  } catch (...) {
    Log(LogLevel::kInfo, "dropped an incoming connection: ", CurrentError().what());
  }
  return true;
}

}  // namespace weft
