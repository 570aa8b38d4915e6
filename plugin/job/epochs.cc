#include "job/epochs.h"

#include "base/log.h"

namespace weft {

Epochs::Epochs(std::unique_ptr<Listener> listener, const Security& security)
    : listener_(std::move(listener)) {
  listener_->Start(security, std::bind_front(&Epochs::Answer, this));
}

std::shared_ptr<Node> Epochs::current() const {
  std::lock_guard lock(mutex_);
  return current_;
}

void Epochs::Begin(std::shared_ptr<Node> node) {
  std::unique_lock lock(mutex_);
  std::swap(current_, node);
  std::vector<std::pair<Hello, ConnectionPtr>> early = std::exchange(early_, {});
  lock.unlock();
  for (auto& [hello, connection] : early) {
    try {
      Answer(hello, std::move(connection));
    } catch (...) {
      Log(LogLevel::kInfo, "dropped an incoming connection: ", CurrentError().what());
    }
  }
}

void Epochs::Answer(const Hello& hello, ConnectionPtr connection) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Node> node = current_;
  const bool is_status = IsQuery(hello.purpose);
  if (!is_status && (!node || hello.epoch > node->topology().epoch())) {
    early_.emplace_back(hello, std::move(connection));
    return;
  }
  lock.unlock();
  if (node && (is_status || hello.epoch == node->topology().epoch())) {
    node->Answer(hello, std::move(connection));
  } else if (is_status) {
    SendStatus(*connection, {});
  }
}

}  // namespace weft
