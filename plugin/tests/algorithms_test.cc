#include "collectives/algorithms.h"

#include <random>

#include "tests/reference.h"

namespace weft::test {
namespace {

constexpr OpKind kKinds[] = {OpKind::kAllReduce, OpKind::kAllGather, OpKind::kReduceScatter,
                             OpKind::kAllToAll,  OpKind::kPermute,   OpKind::kBroadcast};

// Checks each size, and one element less and more.
void CheckAround(Cluster& cluster, OpKind kind, const std::vector<int>& devices,
                 const std::vector<size_t>& sizes) {
  const size_t element = kind == OpKind::kAllReduce || kind == OpKind::kReduceScatter ? 4 : 1;
  for (const size_t middle : sizes) {
    for (const size_t size : {middle - element, middle, middle + element}) {
      if (size > middle + element) continue;  // Below zero.
      if (kBytesAreSlow && middle > kSmall && size <= middle) continue;
      CheckCollective(cluster, kind, devices, size);
      if (kind == OpKind::kAllReduce) CheckCollective(cluster, kind, devices, size, true);
    }
  }
}

// Every collective at every size where something changes. The large sizes are tried in the groups
// where they come to at most `most_bytes` over all devices; the small ones reach every algorithm.
void CheckEverything(Cluster& cluster, const std::vector<int>& devices,
                     size_t most_bytes = 24 << 20) {
  const size_t count = devices.size();
  if (Network() == Transport::kRdma) most_bytes = std::min<size_t>(most_bytes, 4 << 20);
  if (kBytesAreSlow) most_bytes = 1 << 20;
  for (const OpKind kind : kKinds) {
    const bool has_shares =
        kind == OpKind::kAllGather || kind == OpKind::kReduceScatter || kind == OpKind::kAllToAll;
    std::vector<size_t> sizes{0, kSmall};
    std::vector<size_t> large{kChunk, kMaxFramePayload};  // kChunk is also all of a link's cells.
    if (has_shares) sizes.push_back(4 << 10);             // An all-to-all is relayed up to here.
    if (kind == OpKind::kAllReduce) {
      if (count >= 8) sizes.push_back(kSmall * (count / 4));
      large.push_back(kChunk * count);
    }
    for (const size_t size : large) {
      if (size * count * (has_shares ? count : 1) <= most_bytes) sizes.push_back(size);
    }
    CheckAround(cluster, kind, devices, sizes);
  }
}

std::vector<int> GroupSizes() {
  if (kBytesAreSlow || Network() == Transport::kRdma) return {2, 3, 4};
  return {1, 2, 3, 4, 5, 8, 11, 16};
}

TEST_SUITE_BEGIN("network");

TEST_CASE("collectives between hosts") {
  for (const int count : GroupSizes()) {
    Cluster cluster(Hosts(count));
    CheckEverything(cluster, cluster.devices());
    for (const LinkStatus& link : cluster.LinksOf(0)) CHECK_EQ(link.transport, Name(Network()));
  }
}

TEST_CASE("a message of more than 8 MiB" * doctest::skip(kBytesAreSlow)) {
  Cluster cluster(Hosts(2));
  CheckCollective(cluster, OpKind::kPermute, {0, 1}, (9 << 20) + 1);
  CheckCollective(cluster, OpKind::kAllReduce, {0, 1}, (9 << 20) + 4, true);
  CHECK_EQ(cluster.LinksOf(0).at(0).bytes_sent, (18 << 20) + 5);
}

TEST_CASE("each pair gets its best transport, unless one is forced") {
  for (const bool forced : {false, true}) {
    Cluster cluster({{2, 1}, {1}}, {.forced = forced ? std::optional(Network()) : std::nullopt});
    CheckCollective(cluster, OpKind::kAllToAll, cluster.devices(), 8);
    const std::vector<LinkStatus> links = cluster.LinksOf(0);
    CHECK_EQ(links.at(0).transport, "local");
    CHECK_EQ(links.at(1).transport, forced ? Name(Network()) : "shm");
    CHECK_EQ(links.at(2).transport, Name(Network()));
  }
}

TEST_SUITE_END();

TEST_CASE("collectives through memory") {
  for (const Layout& layout : {Layout{{2}}, Layout{{5}}, Layout{{1, 1}}, Layout{{1, 1, 1}}}) {
    Cluster cluster(layout);
    CheckEverything(cluster, cluster.devices());
  }
}

TEST_CASE("collectives on hosts with several devices") {
  for (const Layout& layout : {Layout{{2}, {2}}, Layout{{1}, {3}}, Layout{{2, 3}, {1}, {1, 1}}}) {
    Cluster cluster(layout);
    CheckEverything(cluster, cluster.devices(), 2 << 20);
  }
  Cluster cluster({{1}, {2}});
  CheckAround(cluster, OpKind::kAllReduce, cluster.devices(), {kWave});
}

TEST_CASE("rings of several waves" *
          doctest::skip(kBytesAreSlow || Network() == Transport::kRdma)) {
  for (const Layout& layout : {Hosts(3), Layout{{2, 1}, {1}, {1, 1}}}) {
    Cluster cluster(layout);
    const std::vector<int> all = cluster.devices();
    const size_t share = ShareOfWave(Group(all, 0, cluster.node(0).fabric()));
    for (const OpKind kind : {OpKind::kAllGather, OpKind::kReduceScatter}) {
      CheckAround(cluster, kind, all, {share, 4 * share});
    }
    for (const bool in_place : {false, true}) {
      CheckCollective(cluster, OpKind::kAllReduce, all, 5 * kWave + 4, in_place);
    }
  }
}

TEST_CASE("permuted groups and subgroups") {
  Cluster cluster({{2, 1}, {1}, {3}, {1}});
  std::mt19937 random(1);
  for (const int count : {8, 7, 5, 4, 3, 3, 2, 2}) {
    std::vector<int> devices = cluster.devices();
    std::ranges::shuffle(devices, random);
    devices.resize(count);
    for (const OpKind kind : kKinds) {
      for (const size_t size : {size_t{12}, 2 * kSmall + 4}) {
        CheckCollective(cluster, kind, devices, size);
      }
    }
  }
}

TEST_CASE("an all-reduce of many operands") {
  Cluster cluster(Hosts(3));
  const std::vector<size_t> sizes{4, 0, 400, kChunk - 404, 4, kChunk + 4, 8, 8};
  CheckNoErrors(cluster.Launch(cluster.devices(), [&](Engine& engine) {
    const int self = engine.device();
    std::vector<Buffer> results, sums;
    std::vector<Bytes> inputs;
    for (size_t i = 0; i < sizes.size(); ++i) {
      inputs.push_back(Noise(3 * i + self, sizes[i]));
      results.emplace_back(sizes[i]);
      sums.emplace_back(sizes[i]);
      for (const int device : {0, 1, 2}) AddWords(sums[i], Noise(3 * i + device, sizes[i]));
    }
    engine.Run(MakeOperation(cluster.NodeOf(self), OpKind::kAllReduce, {0, 1, 2}, self), inputs,
               std::vector<MutableBytes>(results.begin(), results.end()));
    for (size_t i = 0; i < sizes.size(); ++i) CHECK(Same(results[i], sums[i]));
  }));
}

TEST_CASE("every replica gets the same bits, run after run") {
  for (const Layout& layout : {Hosts(2), Hosts(5), Layout{{2, 1}, {2}, {1}}}) {
    Cluster cluster(layout);
    const std::vector<int> devices = cluster.devices();
    for (const auto& [reducer, dtype] :
         {std::pair(Reducer::kSum, DType::kF32), std::pair(Reducer::kMax, DType::kF32),
          std::pair(Reducer::kProduct, DType::kC128)}) {
      for (const size_t size : {kSmall / 2, kChunk + 16}) {
        // Random bits include NaNs of many kinds, and sums whose rounding depends on their order.
        std::vector<Buffer> results(2 * devices.size(), Buffer(size));
        CheckNoErrors(cluster.Launch(devices, [&](Engine& engine) {
          const int self = engine.device();
          Operation sum = MakeOperation(cluster.NodeOf(self), OpKind::kAllReduce, devices, self);
          sum.reducer = reducer;
          sum.dtype = dtype;
          for (const int run : {0, 1})
            RunOne(engine, sum, Noise(self, size), results[2 * self + run]);
        }));
        for (const Buffer& result : results) CHECK(Same(result, results[0]));
      }
    }
  }
}

TEST_CASE("a device that a permute or a broadcast leaves out gets zeros") {
  Cluster cluster(Hosts(3));
  CheckNoErrors(cluster.Launch(cluster.devices(), [&](Engine& engine) {
    const int self = engine.device();
    const Buffer zeros(5);
    Buffer out(5, std::byte{1});
    RunOne(engine,
           {.kind = OpKind::kPermute, .source = self == 0 ? 2 : -1, .target = self == 2 ? 0 : -1},
           Noise(self, 5), out);
    CHECK(Same(out, self == 0 ? Noise(2, 5) : zeros));
    RunOne(engine,
           self == 0 ? Operation{.kind = OpKind::kBroadcast}
                     : MakeOperation(cluster.NodeOf(self), OpKind::kBroadcast, {2, 1}, self),
           Noise(self, 5), out);
    CHECK(Same(out, self == 0 ? zeros : Noise(2, 5)));
  }));
}

TEST_CASE("no device passes a barrier before all have reached it") {
  Cluster cluster({{2}, {1}, {1, 1}});
  std::atomic<int> arrived = 0;
  CheckNoErrors(cluster.Launch(cluster.devices(), [&](Engine& engine) {
    const int self = engine.device();
    std::this_thread::sleep_for(10ms * self);
    ++arrived;
    engine.Run(MakeOperation(cluster.NodeOf(self), OpKind::kBarrier, cluster.devices(), self), {},
               {});
    CHECK_EQ(arrived.load(), 5);
  }));
}

TEST_CASE("ragged all-to-all") {
  // Device `from` sends (from + 2 * to) % 3 rows from its row 2 * to, to row 2 * from of `to`.
  constexpr size_t kRow = 5, kSize = 6 * kRow;
  Cluster cluster({{2}, {1}});
  const auto run = [&](Engine& engine, int64_t shift) {
    const int self = engine.device();
    std::vector<int64_t> lists[4];
    const Bytes before = Noise(9, kSize);
    Buffer out(kSize), expected(before.begin(), before.end());
    for (const int peer : {0, 1, 2}) {
      lists[0].push_back(2 * peer);
      lists[1].push_back((self + 2 * peer) % 3);
      lists[2].push_back(2 * self + shift);
      lists[3].push_back((peer + 2 * self) % 3);
      Copy(Noise(peer, kSize).subspan(2 * self * kRow, lists[3].back() * kRow),
           MutableBytes(expected).subspan(2 * peer * kRow));
    }
    std::vector<Bytes> inputs{Noise(self, kSize), before};
    for (const auto& list : lists) inputs.push_back(std::as_bytes(std::span(list)));
    Operation ragged =
        MakeOperation(cluster.NodeOf(self), OpKind::kRaggedAllToAll, {0, 1, 2}, self);
    ragged.row_bytes = kRow;
    engine.Run(ragged, inputs, std::vector<MutableBytes>{out});
    CHECK(Same(out, expected));
  };
  for (const std::string& error :
       cluster.Launch({0, 1, 2}, [&](Engine& engine) { run(engine, 6); })) {
    CHECK_MENTIONS(error, "outside the 6 rows of its output");
  }
  CheckNoErrors(cluster.Launch({0, 1, 2}, [&](Engine& engine) { run(engine, 0); }));
}

}  // namespace
}  // namespace weft::test
