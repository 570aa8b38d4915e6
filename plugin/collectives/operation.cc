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
  for (const int share : shares) ring.devices.push_back(ordered.devices[share]);
  if (const auto twice = std::ranges::adjacent_find(ring.devices); twice != ring.devices.end()) {
    throw Error(Code::kInvalidArgument, "weft: device ", *twice, " is twice in one group");
  }
  for (Team* team : {&ordered, &ring}) FindSelf(*team, self);
  if (ordered.me < 0) {
    throw Error(Code::kInvalidArgument, "weft: device ", self, " is not in its own group");
  }
  const auto home = [&](int place) { return fabric.Neighbourhood(ring.devices[place]); };
  is_in_process = std::ranges::all_of(ring.devices, [&](int each) { return fabric.IsLocal(each); });
  spans_hosts = home(0) != home(size() - 1);
  for (int place = 0; place < size(); ++place) {
    if (place == 0 || !spans_hosts || home(place) != home(place - 1)) {
      starts.push_back(place);
      leaders.devices.push_back(ring.devices[place]);
    }
    largest_island = std::max(largest_island, place - starts.back() + 1);
    if (place == ring.me) own_island = leaders.size() - 1;
  }
  starts.push_back(size());
  for (const int place : Places(own_island)) island.devices.push_back(ring.devices[place]);
  for (Team* team : {&island, &leaders}) FindSelf(*team, self);
}

int Group::Count(int offset, int count) const {
  const int first = Island(offset), end = first + count;
  return (end <= leaders.size() ? starts[end] : size() + starts[end - leaders.size()]) -
         starts[first];
}

}  // namespace weft
