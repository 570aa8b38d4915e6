// A reliable-connected queue pair with its completion queue and its rings.
#pragma once

#include <optional>

#include "transport/rdma/path.h"
#include "transport/rdma/rings.h"

namespace weft::rdma {

// The most work requests outstanding in each direction.
inline constexpr int kQueueDepth = 80;

// An open port, shared by its queue pairs.
struct Adapter {
  Adapter(Choice chosen, Options wanted);

  Choice choice;
  Options options;
  Handle<ibv_context> context;
  Handle<ibv_pd> domain;
};

// Every call that fails throws RdmaUnavailable.
class QueuePair {
 public:
  explicit QueuePair(std::shared_ptr<const Adapter> adapter);

  const Endpoint& endpoint() const { return self_; }
  void Connect(const Endpoint& peer);

  // Once connected: the smaller of the two ends' figures.
  size_t ring_size() const { return std::min(self_.ring_size, peer_.ring_size); }
  size_t largest_message() const { return std::min(self_.largest_message, peer_.largest_message); }
  // As the adapter reports it.
  int traffic_class() const;
  const Rings& rings() const { return *rings_; }

  // Starts copying part of the outgoing ring to the same place in the peer's incoming one. A `note`
  // completes one of the peer's receives when the bytes are there.
  void Write(size_t offset, size_t size, std::optional<uint32_t> note);

  // Takes completions, and replaces the receives among them. A write's `wr_id` is its size. The
  // caller checks each one's status.
  std::span<const ibv_wc> Poll();

  // Returns a descriptor that becomes readable at the next completion. Poll once more before
  // sleeping on it, and call Disarm afterwards.
  int Arm();
  void Disarm();

 private:
  void PostReceive();
  void Modify(ibv_qp_attr attributes, int mask, const char* action);

  std::shared_ptr<const Adapter> adapter_;
  Handle<ibv_comp_channel> channel_;
  Handle<ibv_cq> queue_;
  std::optional<Rings> rings_;
  Handle<ibv_qp> pair_;  // Last, so that it stops before what it uses goes.
  Endpoint self_, peer_;
  size_t inline_size_ = 0;
  bool armed_ = false;
  std::array<ibv_wc, 16> completions_;
};

}  // namespace weft::rdma
