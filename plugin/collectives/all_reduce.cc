// All-reduce.
//
// Doubling, for small data: in round k, devices whose places differ in bit k swap their sums so far
// and each adds the other's. If the team isn't a power of two, its extra devices first hand their
// data to a partner and get the result back at the end. A pair uses it for longer: one round sends
// no more bytes than a ring would, though each device does twice the arithmetic.
//
// Ring, for large data: a segment is cut into one share per device. Each share goes round the ring
// once, being added to, and the finished share goes round once more. A device passes bytes on as
// they arrive.
//
// In one process, for large data: each device adds up one share where the others have it, and
// writes the sums back there. So each byte goes to another core's cache and back, and is never in a
// link.
//
// Two levels: each island adds up at its leader, the leaders all-reduce, and each broadcasts to its
// own. The bytes between hosts then don't depend on how many devices a host has.
#include <bit>

#include "collectives/trees.h"

namespace weft {
namespace {

bool IsForDoubling(const Team& team, size_t size) {
  return size <= (team.size() == 2 ? kChunk : kSmall * std::max(team.size() / 4, 1));
}

void Doubling(Engine& engine, const Team& team, Kernel kernel, Bytes in, MutableBytes out) {
  const int core = std::bit_floor(static_cast<unsigned>(team.size()));
  if (team.me >= core) {
    Exchange(engine, Send(team.devices[team.me - core], in));
    Exchange(engine, Receive(team.devices[team.me - core], out));
    return;
  }
  const bool has_extra = team.me + core < team.size();
  if (has_extra) {
    Exchange(engine, Receive(team.devices[team.me + core], out, in, kernel));
    in = out;
  }
  for (int bit = 1; bit < core; bit *= 2) {
    const int partner = team.devices[team.me ^ bit];
    Send send(partner, in);
    // In place, the receive must follow the send, which therefore can't wait for the partner's.
    send.lends = false;
    const Send* const sending = engine.Post(send);
    Exchange(engine,
             Receive(partner, out, in, kernel, in.data() == out.data() ? sending : nullptr));
    in = out;
  }
  if (has_extra) Exchange(engine, Send(team.devices[team.me + core], out));
}

void PostRing(Engine& engine, const Team& team, Kernel kernel, Bytes in, MutableBytes out) {
  const int count = team.size();
  ForEachPiece(in.size(), kChunk * count, [&](size_t offset, size_t size) {
    const size_t elements = size / kernel.element_size;
    const auto share = [&](auto whole, int step) {
      const size_t place = team.Place(-(step % count));
      const size_t begin = elements * place / count, end = elements * (place + 1) / count;
      return whole.subspan(offset + begin * kernel.element_size,
                           (end - begin) * kernel.element_size);
    };
    const int previous = team.Neighbour(-1);
    const Receive* arriving = nullptr;
    for (int step = 0; step < 2 * (count - 1); ++step) {
      engine.Post(Send(team.Neighbour(1), step == 0 ? share(in, 0) : share(out, step), arriving));
      const MutableBytes next = share(out, step + 1);
      arriving = engine.Post(step < count - 1 ? Receive(previous, next, share(in, step + 1), kernel)
                                              : Receive(previous, next));
    }
  });
}

void InProcess(Engine& engine, const Group& group, Kernel kernel, Bytes in, MutableBytes out) {
  // With the same piece of every other device's, it stays in the cache.
  constexpr size_t kPiece = 16 << 10;
  const Team& team = group.ring;
  Copy(in, out);
  const Window::Opening opening(engine.window(), out.data());
  std::vector<Window::Ticket> tickets(team.size());
  AllGather(engine, group, BytesOf(opening.ticket()), std::as_writable_bytes(std::span(tickets)));
  std::erase(tickets, opening.ticket());
  if (const Window::Visit visit(tickets); visit) {
    const auto start = [&](size_t place) {
      return out.size() / kPiece * place / team.size() * kPiece;
    };
    const size_t begin = start(team.me),
                 end = team.me + 1 < team.size() ? start(team.me + 1) : out.size();
    ForEachPiece(end - begin, kPiece, [&](size_t offset, size_t size) {
      const MutableBytes sum = out.subspan(offset += begin, size);
      for (const Window::Ticket& each : tickets) {
        kernel.apply(sum.data(), sum.data(), each.data + offset, size / kernel.element_size);
      }
      for (const Window::Ticket& each : tickets) Copy(sum, {each.data + offset, size});
    });
  } else {
    engine.GiveUp();
  }
  Doubling(engine, team, kernel, {}, {});  // Until all have finished.
}

}  // namespace

void AllReduce(Engine& engine, const Group& group, Kernel kernel, Bytes in, MutableBytes out) {
  const Team &island = group.island, &leaders = group.leaders;
  if (group.size() == 1) return Copy(in, out);
  const bool doubles = IsForDoubling(leaders, in.size());
  if (doubles && island.size() == 1) return Doubling(engine, leaders, kernel, in, out);
  if (group.is_in_process) return InProcess(engine, group, kernel, in, out);
  const Bytes sum = island.size() == 1 ? in : out;
  const auto to_leader = [&](size_t offset, size_t size) {
    PostReduce(engine, island, kernel, in.subspan(offset, size), out.subspan(offset, size));
  };
  const auto between_leaders = [&](size_t offset, size_t size) {
    if (!group.leads()) return;
    (doubles ? Doubling : PostRing)(engine, leaders, kernel, sum.subspan(offset, size),
                                    out.subspan(offset, size));
  };
  const auto from_leader = [&](size_t offset, size_t size) {
    PostBroadcast(engine, island, out.subspan(offset, size));
  };
  // Whatever is small enough for doubling is one wave.
  const size_t turn = kChunk * leaders.size();
  const size_t wave =
      std::max<size_t>((group.has_two_levels() ? kWave : 4 * kWave) / turn, 1) * turn;
  InWaves(engine, in.size(), wave, to_leader, between_leaders, from_leader);
}

}  // namespace weft
