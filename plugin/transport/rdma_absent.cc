#include "transport/rdma.h"

namespace weft {
namespace {

[[noreturn]] void ThrowNotBuilt() {
  throw RdmaUnavailable(
      "this build of weft has no RDMA support. Install the verbs headers (libibverbs-dev on "
      "Debian and Ubuntu, rdma-core-devel on Fedora and RHEL), then reinstall jax-weft.");
}

}  // namespace

std::shared_ptr<RdmaPort> OpenRdmaPort(const rdma::Options&, const std::string&, int) {
  ThrowNotBuilt();
}

std::vector<rdma::PortInfo> rdma::SurveyPorts() { ThrowNotBuilt(); }

}  // namespace weft
