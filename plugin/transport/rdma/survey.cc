#include "transport/rdma/survey.h"

#include <arpa/inet.h>

#include <fstream>

#include "transport/rdma/host.h"

namespace weft::rdma {
namespace {

struct DeviceList {
  DeviceList() {
    int count = 0;
    list.reset(Verbs().get_device_list(&count));
    if (list == nullptr && errno != ENOSYS) ThrowCannot("list the RDMA adapters", errno);
    if (list == nullptr || count == 0) {
      throw RdmaUnavailable(
          "no RDMA adapter was found. If this host has one, load its driver and ib_uverbs, install "
          "ibverbs-providers, and give a container `--device /dev/infiniband`.");
    }
    devices.assign(list.get(), list.get() + count);
    std::ranges::sort(devices, {},
                      [](ibv_device* device) { return std::string_view(device->name); });
  }

  Handle<ibv_device*> list;
  std::vector<ibv_device*> devices;
};

const char* StateText(ibv_port_state state) {
  switch (state) {
    case IBV_PORT_ACTIVE:
      return kActive;
    case IBV_PORT_INIT:
    case IBV_PORT_ARMED:
      return "waiting for a subnet manager";
    default:
      return "down";
  }
}

// From sysfs, since only recent versions of libibverbs have a call for it.
std::string RoceVersion(const ibv_device& device, int port, int index) {
  std::ifstream file(Cat(device.ibdev_path, "/ports/", port, "/gid_attrs/types/", index));
  std::string type;
  if (!std::getline(file, type)) return "unknown";
  return type == kRoceV2 ? kRoceV2 : "RoCE v1";
}

PortInfo SurveyPort(ibv_context* context, int port) {
  const ibv_port_attr attributes = QueryPort(context, port);
  const bool is_roce = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
  PortInfo info{context->device->name, port, StateText(attributes.state),
                is_roce ? kEthernet : "InfiniBand", MtuBytes(attributes.active_mtu)};
  for (int index = 0; index < attributes.gid_tbl_len; ++index) {
    ibv_gid gid{};
    // An unused InfiniBand entry still has the subnet's prefix.
    if (Verbs().query_gid(context, port, index, &gid) != 0 ||
        (gid.global.interface_id == 0 && (!is_roce || gid.global.subnet_prefix == 0))) {
      continue;
    }
    info.gids.push_back({index, is_roce ? RoceVersion(*context->device, port, index) : "IB",
                         std::to_array(gid.raw)});
  }
  info.partition_keys.clear();
  for (int index = 0; index < attributes.pkey_tbl_len; ++index) {
    __be16 key = 0;
    Verbs().query_pkey(context, port, index, &key);
    info.partition_keys.push_back(ntohs(key));
  }
  info.node = NodeOfAdapter(info.device);
  if (context->device->transport_type != IBV_TRANSPORT_IB) {
    info.fault = "is neither InfiniBand nor RoCE";
  }
  return info;
}

}  // namespace

std::vector<PortInfo> SurveyPorts() {
  std::vector<PortInfo> ports;
  const DeviceList all;
  for (ibv_device* device : all.devices) {
    const Handle<ibv_context> context(Verbs().open_device(device));
    ibv_device_attr attributes{};
    if (context == nullptr || Verbs().query_device(context.get(), &attributes) != 0) {
      const std::string fault = Cat("cannot be opened (", ErrnoText(errno), ": check access to ",
                                    "/dev/infiniband/", device->dev_name, ")");
      ports.push_back({device->name, 1, "inaccessible", "unknown", 0, {}, fault});
      continue;
    }
    for (int port = 1; port <= attributes.phys_port_cnt; ++port) {
      ports.push_back(SurveyPort(context.get(), port));
    }
  }
  return ports;
}

Handle<ibv_context> OpenDevice(const std::string& name) {
  const DeviceList all;
  for (ibv_device* device : all.devices) {
    if (name == device->name) return Own(Verbs().open_device(device), "open the RDMA adapter");
  }
  throw RdmaUnavailable("the RDMA adapter ", name, " has gone.");
}

ibv_port_attr QueryPort(ibv_context* context, int port) {
  ibv_port_attr attributes{};
  // The exported function fills in only the fields up to `flags`, which are all that is needed.
  auto* const oldest = reinterpret_cast<_compat_ibv_port_attr*>(&attributes);
  if (Verbs().query_port(context, port, oldest) != 0) ThrowCannot("query the RDMA port", errno);
  return attributes;
}

}  // namespace weft::rdma
