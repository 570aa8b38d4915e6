// All-to-all and permute.
//
// Direct: every byte has one destination and goes straight there.
//
// Relayed, for small data and more than a few devices: each island gathers at its leader, which
// makes a parcel for each island. A parcel that has to go k islands ahead makes one hop for each
// bit of k, and a round makes the hops of one length (Bruck's algorithm). The leaders then scatter.
#include "collectives/trees.h"

namespace weft {
namespace {

// Relaying sends each byte up to log2(N) times, so it stops paying sooner than kSmall.
constexpr size_t kLargestRelayed = 4 << 10;

void SwapDirectly(Engine& engine, const Team& team, Bytes in, MutableBytes out) {
  const size_t size = in.size() / team.size();
  const auto share = [&](auto whole, int step) {
    return whole.subspan(team.Place(step) * size, size);
  };
  for (int step = 1; step < team.size(); ++step) {
    engine.Post(Send(team.Neighbour(step), share(in, step)));
    engine.Post(Receive(team.Neighbour(-step), share(out, -step)));
  }
  engine.Complete();
  Copy(share(in, 0), share(out, 0));
}

class Relaying {
 public:
  Relaying(const Group& group, size_t whole)
      : group_(group),
        islands_(group.leaders.size()),
        whole_(whole),
        share_(whole / group.size()),
        room_(share_ * group.largest_island * group.largest_island) {}

  size_t scratch_size() const { return group_.largest_island * whole_ + 2 * islands_ * room_; }

  void Run(Engine& engine, Bytes in, MutableBytes out) {
    const Team& island = group_.island;
    const MutableBytes scratch = engine.Scratch(scratch_size());
    rows_ = scratch.first(island.size() * whole_);
    parcels_ = scratch.subspan(rows_.size(), islands_ * room_);
    const MutableBytes packed = scratch.last(islands_ * room_),
                       row = Share(rows_, island.me, island.size());
    Copy(in, row);
    Gather(engine, island, rows_);
    if (group_.leads()) {
      ForEachShare(1, [](MutableBytes in_row, MutableBytes in_parcel) { Copy(in_row, in_parcel); });
      for (int bit = 1; bit < islands_; bit *= 2) Hop(engine, bit, packed);
      ForEachShare(-1,
                   [](MutableBytes in_row, MutableBytes in_parcel) { Copy(in_parcel, in_row); });
    }
    Scatter(engine, island, rows_);
    Copy(row, out);
  }

 private:
  // A parcel has a share for each sender and receiver, by sender. At first the one for `distance`
  // goes to the island so far ahead, and at the end it comes from the one so far behind.
  template <typename Body>
  void ForEachShare(int direction, Body body) const {
    const int own_count = group_.island.size();
    for (int distance = 0; distance < islands_; ++distance) {
      const auto places = group_.Places(group_.Island(direction * distance));
      const int their_count = places.size();
      for (int own = 0; own < own_count; ++own) {
        for (int their = 0; their < their_count; ++their) {
          const int index = direction > 0 ? own * their_count + their : their * own_count + own;
          body(rows_.subspan(own * whole_ + group_.shares[places[their]] * share_, share_),
               parcels_.subspan(distance * room_ + index * share_, share_));
        }
      }
    }
  }

  // The parcel that is here when it has made those of its hops that are shorter than `bit`.
  MutableBytes Parcel(int distance, int bit) const {
    const int source = -(distance & (bit - 1));
    return parcels_.subspan(distance * room_,
                            share_ * group_.Count(source, 1) * group_.Count(source + distance, 1));
  }

  // At most half of the parcels move.
  void Hop(Engine& engine, int bit, MutableBytes packed) const {
    const auto for_each_moving = [&](auto body) {
      for (int distance = bit; distance < islands_; distance = (distance + 1) | bit) body(distance);
    };
    const MutableBytes arrived = packed.subspan(packed.size() / 2);
    size_t sent = 0, received = 0, unpacked = 0;
    for_each_moving([&](int distance) {
      const Bytes parcel = Parcel(distance, bit);
      Copy(parcel, packed.subspan(std::exchange(sent, sent + parcel.size())));
      received += Parcel(distance, 2 * bit).size();
    });
    Exchange(engine, Send(group_.leaders.Neighbour(bit), packed.first(sent)),
             Receive(group_.leaders.Neighbour(-bit), arrived.first(received)));
    for_each_moving([&](int distance) {
      const MutableBytes parcel = Parcel(distance, 2 * bit);
      Copy(arrived.subspan(std::exchange(unpacked, unpacked + parcel.size()), parcel.size()),
           parcel);
    });
  }

  const Group& group_;
  const int islands_;
  const size_t whole_, share_;
  const size_t room_;  // For the largest parcel.
  MutableBytes rows_;  // The operands of the island's devices, and later their results.
  MutableBytes parcels_;
};

}  // namespace

void AllToAll(Engine& engine, const Group& group, Bytes in, MutableBytes out) {
  if (!IsFew(group) && in.size() <= kLargestRelayed * group.size()) {
    Relaying relaying(group, in.size());
    if (relaying.scratch_size() <= kMostScratch) return relaying.Run(engine, in, out);
  }
  SwapDirectly(engine, group.ordered, in, out);
}

void Permute(Engine& engine, int source, int target, Bytes in, MutableBytes out) {
  if (source == engine.device()) return Copy(in, out);
  if (target >= 0) engine.Post(Send(target, in));
  if (source >= 0) engine.Post(Receive(source, out));
  engine.Complete();
  if (source < 0) std::ranges::fill(out, std::byte{0});
}

}  // namespace weft
