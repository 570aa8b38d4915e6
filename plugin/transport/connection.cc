#include "transport/connection.h"

namespace weft {

bool Connection::BeginWait(bool to_send, std::vector<pollfd>& fds) {
  fds.push_back(wire_->Watch(to_send ? POLLOUT : POLLIN));
  return to_send ? !wire_->is_lost() : !HasInput() && !wire_->has_news();
}

void Connection::Await(bool to_send, const DeadlineCheck& check_deadline) {
  check_deadline();
  std::vector<pollfd> fds;
  if (BeginWait(to_send, fds) && poll(fds.data(), fds.size(), 100) == 0) CheckHealth();
}

void Connection::SendAll(Bytes data, const DeadlineCheck& check_deadline) {
  while (!(data = data.subspan(Send({}, data))).empty() || !Flush()) Await(true, check_deadline);
}

void Connection::ReceiveAll(MutableBytes into, const DeadlineCheck& check_deadline) {
  while (!into.empty() && !(into = into.subspan(Read(into))).empty()) Await(false, check_deadline);
}

}  // namespace weft
