#include "collectives/operation.h"

#include <numeric>

namespace weft {
namespace {

void FindSelf(Team& team, int self) {
  const auto found = std::ranges::find(team.devices, self);
  team.me = found == team.devices.end() ? -1 : found - team.devices.begin();
}

}  // namespace

Group::Group(std::vector<int> devices, int self, const Fabric& fabric)
    : ordered{std::move(devices)}, shares(ordered.devices.size()) {
  std::iota(shares.begin(), shares.end(), 0);
  std::ranges::sort(shares, {}, [&](int share) {
    return std::pair(fabric.Neighbourhood(ordered.devices[share]), ordered.devices[share]);
  });
  for (const int share : shares) {
    const int device = ordered.devices[share];
    const int neighbourhood = fabric.Neighbourhood(device);
    if (ring.devices.empty() || neighbourhood != fabric.Neighbourhood(ring.devices.back())) {
      leaders.devices.push_back(device);
    } else if (device == ring.devices.back()) {
      throw Error(Code::kInvalidArgument, "weft: device ", device, " is twice in one group");
    }
    if (neighbourhood == fabric.Neighbourhood(self)) nearby.devices.push_back(device);
    ring.devices.push_back(device);
  }
  for (Team* team : {&ordered, &ring, &nearby, &leaders}) FindSelf(*team, self);
  if (ordered.me < 0) {
    throw Error(Code::kInvalidArgument, "weft: device ", self, " is not in its own group");
  }
}

}  // namespace weft
