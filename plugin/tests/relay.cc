#include "tests/relay.h"

#include <sys/socket.h>

#include "transport/link.h"

namespace weft::test {

Relay::Relay(std::string address, int port)
    : address_(std::move(address)),
      target_(port),
      listener_(ListenTcp(address_, 0, 0)),
      port_(LocalPort(listener_)),
      thread_([this] { Run(); }) {}

Relay::~Relay() {
  stopping_ = true;
  thread_.join();
}

void Relay::Meddle(Meddler meddler) {
  std::lock_guard lock(mutex_);
  meddler_ = std::move(meddler);
}

Relay::Buffer Relay::Seen(Flow flow) {
  std::lock_guard lock(mutex_);
  return seen_[flow];
}

int Relay::connections() {
  std::lock_guard lock(mutex_);
  return connections_;
}

void Relay::Reset(int connection) {
  std::lock_guard lock(mutex_);
  halves_.remove_if([&](const Half& half) {
    if (connection >= 0 && half.flow.connection != connection) return false;
    const sockaddr nowhere{AF_UNSPEC};  // Closing it would wait for the thread that polls it.
    connect(half.from->get(), &nowhere, sizeof(nowhere));
    return true;
  });
}

void Relay::Close() {
  std::lock_guard lock(mutex_);
  shutdown(listener_.get(), SHUT_RDWR);
  listener_ = Fd();
}

void Relay::Run() {
  while (!stopping_) {
    std::vector<pollfd> fds;
    {
      std::lock_guard lock(mutex_);
      const int fd = accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK);
      try {
        const auto caller = std::make_shared<Fd>(fd, "a socket");
        TuneTcp(*caller);
        const auto called = std::make_shared<Fd>(ConnectTcp(address_, target_, GiveUpAfter(10s)));
        halves_.push_back({{connections_, true}, caller, called});
        halves_.push_back({{connections_++, false}, called, caller});
      } catch (const Error&) {
        // Nobody has called, or nobody is there to call.
      }
      fds.push_back({listener_.get(), POLLIN, 0});
      for (Half& half : halves_) {
        if (!half.ended) Pass(half);
        if (half.ended) continue;
        fds.push_back(half.waiting.empty() ? pollfd{half.from->get(), POLLIN, 0}
                                           : pollfd{half.to->get(), POLLOUT, 0});
      }
    }
    poll(fds.data(), fds.size(), 5);
  }
}

void Relay::Pass(Half& half) {
  try {
    if (half.waiting.empty()) {
      std::byte piece[64 << 10];
      half.waiting.assign(piece, piece + ReceiveSome(*half.from, piece));
      Buffer& seen = seen_[half.flow];
      const size_t offset = seen.size();
      seen.insert(seen.end(), half.waiting.begin(), half.waiting.end());
      if (meddler_ && !half.waiting.empty()) meddler_(half.flow, offset, half.waiting);
    }
    const Bytes part = half.waiting;
    half.waiting.erase(half.waiting.begin(), half.waiting.begin() + SendSome(*half.to, {&part, 1}));
  } catch (const LinkError&) {
    half.ended = true;
    shutdown(half.to->get(), SHUT_WR);
  }
}

}  // namespace weft::test
