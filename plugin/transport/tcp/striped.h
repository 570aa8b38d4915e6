// A link that deals one stream of bytes out over several connections. It begins with one, and asks
// for the others when it first carries something large.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "transport/connection.h"

namespace weft {

inline constexpr int kMostConnections = 16;

// Where a link's further connections wait for the thread that drives it. Any thread may call it.
class Arrivals {
 public:
  struct Arrival {
    ConnectionPtr connection;
    std::string where;  // For messages. Empty if it takes the same path as the first.
  };

  // Both ends give a connection the same `index`, from 1. Throws LinkError.
  void Add(int index, Arrival arrival);
  std::map<int, Arrival> Take();

 private:
  std::mutex mutex_;
  std::map<int, Arrival> waiting_;
  std::vector<int> known_;
};

// `call_others` is called at most once, and must not wait. It is null at the end that answers.
// Connections that never arrive cost only speed.
std::unique_ptr<Link> MakeStripedLink(ConnectionPtr first, std::shared_ptr<Arrivals> arrivals,
                                      std::function<void()> call_others);

}  // namespace weft
