#include <arpa/inet.h>
#include <unistd.h>

#include <fstream>

#include "tests/cluster.h"
#include "transport/rdma/host.h"
#include "transport/rdma/path.h"

namespace weft::test {
namespace {

rdma::GidEntry Entry(int index, const char* type, const char* text) {
  rdma::GidEntry entry{index, type};
  inet_pton(AF_INET6, text, entry.gid.data());
  return entry;
}

rdma::PortInfo Roce(const char* device, const char* state, std::vector<rdma::GidEntry> gids) {
  return {device, 1, state, "Ethernet", 1024, std::move(gids)};
}

// The name of the choice, or why there is none.
std::string Chosen(const std::vector<rdma::PortInfo>& ports, const std::string& wanted,
                   const std::string& address = "10.0.0.7") {
  try {
    return rdma::Choose(ports, {wanted}, {address}).name();
  } catch (const RdmaUnavailable& error) {
    return error.what();
  }
}

const std::vector<rdma::PortInfo>& MixedPorts() {
  static const std::vector<rdma::PortInfo> ports{
      Roce("a", "down", {Entry(1, "RoCE v2", "::ffff:10.0.0.7")}),
      Roce("b", "active",
           {Entry(0, "RoCE v2", "fe80::1"), Entry(2, "RoCE v1", "::ffff:10.0.0.7"),
            Entry(3, "RoCE v2", "::ffff:169.254.0.1")}),
      {"c", 1, "active", "Ethernet", 1024, {}, "is neither InfiniBand nor RoCE"},
      {"d", 1, "down", "InfiniBand"},
      {"d", 2, "active", "InfiniBand", 4096, {Entry(0, "IB", "fe80::2")}}};
  return ports;
}

TEST_CASE("the first usable RDMA port is chosen, and the others are explained") {
  const rdma::Choice choice = rdma::Choose(MixedPorts(), {}, {"10.0.0.7"});
  CHECK_EQ(choice.name(), "d:2:0");
  for (const char* reason :
       {"a:1 is down", "b:1 has no routable RoCE v2 GID", "c:1 is neither", "d:1 is down"}) {
    CHECK_MENTIONS(choice.skipped, reason);
    CHECK_MENTIONS(Chosen({MixedPorts().begin(), MixedPorts().end() - 1}, ""), reason);
  }
}

TEST_CASE("each RDMA port can be explained by itself") {
  CHECK_EQ(rdma::WhyUnusable(MixedPorts()[0], "10.0.0.7"), "is down");
  CHECK_MENTIONS(rdma::WhyUnusable(MixedPorts()[1], "10.0.0.7"), "has no routable RoCE v2 GID");
  CHECK_EQ(rdma::WhyUnusable(MixedPorts()[4], "10.0.0.7"), "");
}

TEST_CASE("a RoCE GID is chosen by what it says, not by its index") {
  const rdma::PortInfo port =
      Roce("a", "active",
           {Entry(0, "RoCE v2", "fe80::1"), Entry(3, "RoCE v2", "fd00::7"),
            Entry(5, "RoCE v2", "::ffff:192.168.0.7"), Entry(8, "RoCE v1", "::ffff:10.0.0.7"),
            Entry(9, "RoCE v2", "::ffff:10.0.0.7")});
  CHECK_EQ(Chosen({port}, "", "10.0.0.7"), "a:1:9");
  CHECK_EQ(Chosen({port}, "", "172.16.0.7"), "a:1:5");
  CHECK_EQ(Chosen({port}, "", ""), "a:1:5");
  CHECK_EQ(Chosen({port}, "", "fd01::1"), "a:1:3");
}

TEST_CASE("WEFT_RDMA_DEVICE is obeyed, or refused with the choices") {
  CHECK_EQ(Chosen(MixedPorts(), "d"), "d:2:0");
  CHECK_EQ(Chosen(MixedPorts(), "b:1:2"), "b:1:2");
  CHECK_MENTIONS(Chosen(MixedPorts(), "d:1"), "d:1 is down");
  CHECK_MENTIONS(Chosen(MixedPorts(), "b:1:1"), "has no GID 1 (it has 0, 2, 3)");
  CHECK_MENTIONS(Chosen(MixedPorts(), "e"), "this host has only a:1, b:1, c:1, d:1, d:2");
  for (const char* bad : {"d:", "d:x", "d:2x", "d:2:0:1", "d::0", "d:99999999999"}) {
    CHECK_MENTIONS(Chosen(MixedPorts(), bad), "must be name[:port[:gid]]");
  }
}

rdma::PortInfo InfiniBand(const char* device, const char* gid, int node) {
  rdma::PortInfo port{device, 1, "active", "InfiniBand", 4096, {Entry(0, "IB", gid)}};
  port.node = node;
  return port;
}

// A host with two sockets: four adapters for its fabric, one on another subnet, and one for RoCE.
std::vector<rdma::PortInfo> TwoSockets() {
  std::vector ports{InfiniBand("mlx5_0", "fe80::a0", 0),
                    InfiniBand("mlx5_1", "fe80::a1", 0),
                    InfiniBand("mlx5_2", "fe80::a2", 1),
                    InfiniBand("mlx5_3", "fe80::a3", 1),
                    InfiniBand("mlx5_4", "fec0::a4", 1),
                    Roce("mlx5_5", "active", {Entry(3, "RoCE v2", "::ffff:10.0.0.7")})};
  ports.back().node = 1;
  return ports;
}

// The last digit of the adapter of each of a host's first five processes.
std::string Spread(rdma::Locality locality, const rdma::Options& options = {}) {
  std::string digits;
  for (locality.index = 0; locality.index < 5; ++locality.index) {
    digits += rdma::Choose(TwoSockets(), options, locality).port.device.back();
  }
  return digits;
}

TEST_CASE("the adapter with the process's address is first, then its node's, each in turn") {
  CHECK_EQ(Spread({"10.0.0.7", 0, {0}}), "55555");
  CHECK_EQ(Spread({"10.1.0.7", 0, {0}, rdma::Guid{0, 0, 0, 0, 0, 0, 0, 0xa3}}), "33333");
  CHECK_EQ(Spread({"10.1.0.7", 0, {0}}), "01010");
  CHECK_EQ(Spread({"10.1.0.7", 0, {1}}), "23232");
  for (const std::set<int>& nodes : {std::set{0, 1}, {2}, {}}) {
    CHECK_EQ(Spread({"10.1.0.7", 0, nodes}), "01230");
  }
  CHECK_EQ(Spread({"10.0.0.7", 0, {0}}, {"mlx5_2"}), "22222");
  CHECK_EQ(rdma::Choose(TwoSockets(), {}, {"10.1.0.7", 0, {1}}).reason,
           "it is on this process's NUMA node; the host's processes take 2 ports in turn");
}

TEST_CASE("sysfs says where an adapter is, and which InfiniBand port has an address") {
  namespace fs = std::filesystem;
  const fs::path sysfs = fs::temp_directory_path() / Cat("weft-sysfs-", getpid());
  const auto write = [&](const std::string& name, const char* text) {
    fs::create_directories((sysfs / name).parent_path());
    std::ofstream(sysfs / name) << text << "\n";
  };
  write("class/infiniband/mlx5_0/device/numa_node", "1");
  write("class/infiniband/mlx5_1/device/numa_node", "-1");
  write(Cat("devices/system/node/node3/cpu", sched_getcpu()), "");
  write("devices/system/node/node4/cpu9999", "");
  write("class/net/lo/address", "00:00:00:00:00:00");
  CHECK_EQ(rdma::NodeOfAdapter("mlx5_0", sysfs), 1);
  for (const char* unknown : {"mlx5_1", "rxe0"}) CHECK_EQ(rdma::NodeOfAdapter(unknown, sysfs), -1);
  CHECK((rdma::OwnNodes(sysfs) == std::set{3}));
  CHECK_FALSE(rdma::PortOfAddress("127.0.0.1", sysfs).has_value());
  write("class/net/lo/address", "00:00:10:29:fe:80:00:00:00:00:00:00:0c:42:a1:03:00:5e:1b:f4");
  CHECK((rdma::PortOfAddress("127.0.0.1", sysfs) ==
         rdma::Guid{12, 0x42, 0xa1, 3, 0, 0x5e, 0x1b, 0xf4}));
  CHECK_FALSE(rdma::PortOfAddress("192.0.2.1", sysfs).has_value());
  fs::remove_all(sysfs);
}

TEST_CASE("a partition key is found in the port's table, as a full member if it can be") {
  std::vector<rdma::PortInfo> ports = TwoSockets();
  ports[2].partition_keys = {0x7fff, 0, 0x0012, 0x8012, 0x0034};
  const auto index_of = [&](uint16_t key) {
    const rdma::Choice choice = rdma::Choose(ports, {.partition_key = key}, {});
    CHECK_EQ(choice.port.device, "mlx5_2");
    return choice.partition_index;
  };
  CHECK((index_of(0x8012) == 3 && index_of(0x0012) == 3 && index_of(0x8034) == 4));
  CHECK_MENTIONS(ErrorOf([&] { index_of(0x8056); }),
                 "mlx5_2:1 is not in partition 0x8056 of WEFT_RDMA_PKEY (it has 0x7fff, 0x0012,");
}

TEST_CASE("a path has a global header wherever a port needs one, and the user's classes") {
  const rdma::Endpoint plain{
      .gid = Entry(0, "IB", "fe80::1").gid, .lid = 7, .partition_key = 0xffff};
  const auto with = [&](auto change) {
    rdma::Endpoint changed = plain;
    change(changed);
    return changed;
  };
  const auto virtual_function = with([](auto& end) { end.needs_grh = true; });
  const auto roce = with([](auto& end) { end.is_roce = true; });
  const auto limited = with([](auto& end) { end.partition_key = 0x7fff; });
  CHECK_FALSE(rdma::FindPath(plain, limited, {}).is_global);
  CHECK(rdma::FindPath(virtual_function, plain, {}).is_global);
  CHECK(rdma::FindPath(plain, virtual_function, {}).is_global);
  CHECK(rdma::FindPath(plain, with([](auto& end) { end.gid[7] = 1; }), {}).is_global);
  const rdma::Path path = rdma::FindPath(roce, roce, {.traffic_class = 106, .service_level = 3});
  CHECK((path.is_global && path.traffic_class == 106 && path.service_level == 3));

  const auto refusal = [](const rdma::Endpoint& a, const rdma::Endpoint& b) {
    return ErrorOf([&] { rdma::FindPath(a, b, {}); });
  };
  CHECK_MENTIONS(refusal(plain, roce), "one port is InfiniBand and the other RoCE");
  CHECK_MENTIONS(refusal(limited, limited), "neither port is a full member");
  CHECK_MENTIONS(refusal(plain, with([](auto& end) { end.partition_key = 0x8001; })),
                 "different partitions (0xffff and 0x8001)");
}

}  // namespace
}  // namespace weft::test
