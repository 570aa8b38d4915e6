// Finds this host's adapters.
#pragma once

#include "transport/rdma/choice.h"
#include "transport/rdma/verbs.h"

namespace weft::rdma {

// Every port of every adapter, in the order of their names. Throws RdmaUnavailable if there is
// none.
std::vector<PortInfo> SurveyPorts();

Handle<ibv_context> OpenDevice(const std::string& name);
ibv_port_attr QueryPort(ibv_context* context, int port);

inline int MtuBytes(int mtu) { return 128 << mtu; }

}  // namespace weft::rdma
