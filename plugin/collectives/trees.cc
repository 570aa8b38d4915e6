#include "collectives/trees.h"

namespace weft {
namespace {

int Parent(const Team& team) { return team.devices[team.me & (team.me - 1)]; }

template <typename Body>
void ForEachChild(const Team& team, Body body) {
  for (int bit = 1; team.me + bit < team.size() && (team.me & bit) == 0; bit *= 2) {
    body(team.me + bit);
  }
}

// The shares of the device at `place`, which isn't the first, and of all that are under it.
MutableBytes Branch(const Team& team, MutableBytes all, int place) {
  const size_t share = all.size() / team.size();
  return all.subspan(place * share, std::min(place & -place, team.size() - place) * share);
}

}  // namespace

void PostReduce(Engine& engine, const Team& team, Kernel kernel, Bytes in, MutableBytes out) {
  const Receive* latest = nullptr;
  ForEachChild(team, [&](int child) {
    latest = engine.Post(Receive(team.devices[child], out, std::exchange(in, out), kernel, latest));
  });
  if (team.me > 0) engine.Post(Send(Parent(team), in, latest));
}

void PostBroadcast(Engine& engine, const Team& team, MutableBytes data) {
  const bool is_chain = data.size() > kSmall;
  const Receive* arriving =
      team.me == 0 ? nullptr
                   : engine.Post(Receive(is_chain ? team.Neighbour(-1) : Parent(team), data));
  const auto pass_on = [&](int place) { engine.Post(Send(team.devices[place], data, arriving)); };
  if (!is_chain) return ForEachChild(team, pass_on);
  if (team.me + 1 < team.size()) pass_on(team.me + 1);
}

void Gather(Engine& engine, const Team& team, MutableBytes all) {
  ForEachChild(team, [&](int child) {
    engine.Post(Receive(team.devices[child], Branch(team, all, child)));
  });
  engine.Complete();
  if (team.me > 0) Exchange(engine, Send(Parent(team), Branch(team, all, team.me)));
}

void Scatter(Engine& engine, const Team& team, MutableBytes all) {
  if (team.me > 0) Exchange(engine, Receive(Parent(team), Branch(team, all, team.me)));
  ForEachChild(
      team, [&](int child) { engine.Post(Send(team.devices[child], Branch(team, all, child))); });
  engine.Complete();
}

}  // namespace weft
