// Links over InfiniBand and RoCE. A build without the verbs headers gets rdma_absent.cc.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/connection.h"
#include "transport/rdma/choice.h"

namespace weft {

// RDMA can't be used here. The text says why, and what to do.
class RdmaUnavailable : public Error {
 public:
  template <typename... Parts>
  explicit RdmaUnavailable(const Parts&... parts) : Error(Code::kUnavailable, parts...) {}
};

// One port of an open adapter. Any thread may call it.
class RdmaPort {
 public:
  virtual ~RdmaPort() = default;

  virtual const rdma::Choice& choice() const = 0;

  // Both ends of a connection call this. It sets up a queue pair, probes it, and takes the
  // connection. If either end fails, both throw RdmaUnavailable and leave the connection with
  // nothing unread, so that it can be the link instead. A port that could not be reached is not
  // tried again for some minutes.
  virtual std::unique_ptr<Link> Connect(ConnectionPtr& connection,
                                        const DeadlineCheck& check_deadline) = 0;
};

// Opens the best port for the process that has that IP address, and that index among those of its
// host. Throws RdmaUnavailable.
std::shared_ptr<RdmaPort> OpenRdmaPort(const rdma::Options& options, const std::string& address,
                                       int local_index = 0);

namespace rdma {

// Every port of every adapter, in the order of their names. Throws RdmaUnavailable if there is
// none.
std::vector<PortInfo> SurveyPorts();

}  // namespace rdma
}  // namespace weft
