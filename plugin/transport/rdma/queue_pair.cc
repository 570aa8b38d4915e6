#include "transport/rdma/queue_pair.h"

#include <arpa/inet.h>
#include <fcntl.h>

#include <bit>

#include "transport/rdma/survey.h"

namespace weft::rdma {
namespace {

// Writes up to this size travel inside their work request, which saves the adapter a read.
constexpr uint32_t kInlineSize = 192;
// A packet is sent again after 4.096 us * 2^20 = 4.3 s. So a partition of 25 s heals, and a longer
// one is an error. Soft-RoCE takes the most retries allowed, 7, to mean that they never end.
constexpr uint8_t kAckTimeout = 20;
constexpr uint8_t kRetries = 6;
// Credits keep a receive posted for every note. Should one ever be missing, retry without end.
constexpr uint8_t kRetryForEver = 7;
constexpr uint8_t kNotReadyDelay = 12;  // 0.64 ms.

}  // namespace

Adapter::Adapter(Choice chosen, Options wanted)
    : choice(std::move(chosen)),
      options(std::move(wanted)),
      context(OpenDevice(choice.port.device)),
      domain(Own(Verbs().alloc_pd(context.get()), "allocate an RDMA protection domain")) {}

QueuePair::QueuePair(std::shared_ptr<const Adapter> adapter) : adapter_(std::move(adapter)) {
  ibv_context* const context = adapter_->context.get();
  channel_ = Own(Verbs().create_comp_channel(context), "create an RDMA completion channel");
  if (fcntl(channel_->fd, F_SETFL, O_NONBLOCK) != 0) ThrowCannot("set up RDMA events", errno);
  queue_ = Own(Verbs().create_cq(context, 2 * kQueueDepth, nullptr, channel_.get(), 0),
               "create an RDMA completion queue");
  // No query gives the largest inline size, so ask for less until the adapter agrees.
  for (const uint32_t inline_size : {kInlineSize, kInlineSize / 2, 0u}) {
    ibv_qp_init_attr wanted{.send_cq = queue_.get(),
                            .recv_cq = queue_.get(),
                            .cap = {kQueueDepth, kQueueDepth, 1, 1, inline_size},
                            .qp_type = IBV_QPT_RC,
                            .sq_sig_all = 1};
    pair_.reset(Verbs().create_qp(adapter_->domain.get(), &wanted));
    inline_size_ = inline_size;
    if (pair_ != nullptr) break;
  }
  if (pair_ == nullptr) ThrowCannot("create an RDMA queue pair", errno);
  rings_.emplace(adapter_->domain.get());

  const uint8_t port_number = adapter_->choice.port.port;
  Modify({.qp_state = IBV_QPS_INIT,
          .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
          .pkey_index = static_cast<uint16_t>(adapter_->choice.partition_index),
          .port_num = port_number},
         IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, "initialise an RDMA queue pair");
  for (int i = 0; i < kQueueDepth; ++i) PostReceive();

  const ibv_port_attr port = QueryPort(context, port_number);
  if (port.state != IBV_PORT_ACTIVE) {
    throw RdmaUnavailable(adapter_->choice.name(), " is no longer active.");
  }
  // Packets still on their way to an earlier queue pair of this number must not fit this one.
  const uint32_t first_packet = Clock::now().time_since_epoch().count() & 0xffffff;
  self_ = {.gid = adapter_->choice.gid.gid,
           .ring_address = reinterpret_cast<uintptr_t>(rings_->incoming()),
           .ring_key = rings_->region().rkey,
           .ring_size = static_cast<uint32_t>(rings_->size()),
           .number = pair_->qp_num,
           .first_packet = first_packet,
           .largest_message = port.max_msg_sz,
           .lid = port.lid,
           .partition_key = adapter_->choice.port.partition_keys[adapter_->choice.partition_index],
           .mtu = static_cast<uint8_t>(port.active_mtu),
           .is_roce = port.link_layer == IBV_LINK_LAYER_ETHERNET,
           .needs_grh = (port.flags & IBV_QPF_GRH_REQUIRED) != 0};
}

void QueuePair::Connect(const Endpoint& peer) {
  const Path found = FindPath(self_, peer, adapter_->options);
  if (!std::has_single_bit(peer.ring_size) || peer.ring_size < kSmallestRing ||
      peer.largest_message == 0) {
    throw RdmaUnavailable("the peer's description of its queue pair is corrupt.");
  }
  peer_ = peer;
  ibv_ah_attr path{.grh = {.sgid_index = static_cast<uint8_t>(adapter_->choice.gid.index),
                           .hop_limit = 255,
                           .traffic_class = found.traffic_class},
                   .dlid = peer.lid,
                   .sl = found.service_level,
                   .is_global = found.is_global,
                   .port_num = static_cast<uint8_t>(adapter_->choice.port.port)};
  std::ranges::copy(peer.gid, path.grh.dgid.raw);
  Modify({.qp_state = IBV_QPS_RTR,
          .path_mtu = static_cast<ibv_mtu>(std::min(self_.mtu, peer.mtu)),
          .rq_psn = peer.first_packet,
          .dest_qp_num = peer.number,
          .ah_attr = path,
          .max_dest_rd_atomic = 1,
          .min_rnr_timer = kNotReadyDelay},
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER,
         Cat("find a path from ", GidText(self_.gid), " to ", GidText(peer.gid)).c_str());
  Modify({.qp_state = IBV_QPS_RTS,
          .sq_psn = self_.first_packet,
          .max_rd_atomic = 1,
          .timeout = kAckTimeout,
          .retry_cnt = kRetries,
          .rnr_retry = kRetryForEver},
         IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
             IBV_QP_RNR_RETRY,
         "start an RDMA queue pair");
}

int QueuePair::traffic_class() const {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr unused;
  Verbs().query_qp(pair_.get(), &attributes, IBV_QP_AV, &unused);
  return attributes.ah_attr.grh.traffic_class;
}

void QueuePair::Modify(ibv_qp_attr attributes, int mask, const char* action) {
  if (const int error = Verbs().modify_qp(pair_.get(), &attributes, IBV_QP_STATE | mask)) {
    ThrowCannot(action, error);
  }
}

void QueuePair::Write(size_t offset, size_t size, std::optional<uint32_t> note) {
  ibv_sge source{reinterpret_cast<uintptr_t>(rings_->outgoing() + offset),
                 static_cast<uint32_t>(size), rings_->region().lkey};
  ibv_send_wr request{}, *refused;
  request.wr_id = size;
  request.sg_list = &source;
  request.num_sge = size > 0;  // To some adapters a length of 0 means 2 GiB.
  request.opcode = note ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
  request.send_flags = size > 0 && size <= inline_size_ ? IBV_SEND_INLINE : 0;
  request.imm_data = htonl(note.value_or(0));
  request.wr.rdma = {peer_.ring_address + offset, peer_.ring_key};
  if (const int error = ibv_post_send(pair_.get(), &request, &refused)) {
    ThrowCannot("post an RDMA write", error);
  }
}

void QueuePair::PostReceive() {
  ibv_recv_wr request{}, *refused;
  if (const int error = ibv_post_recv(pair_.get(), &request, &refused)) {
    ThrowCannot("post an RDMA receive", error);
  }
}

std::span<const ibv_wc> QueuePair::Poll() {
  const int count = ibv_poll_cq(queue_.get(), completions_.size(), completions_.data());
  if (count < 0) ThrowCannot("poll an RDMA completion queue", EIO);
  const std::span<const ibv_wc> done(completions_.data(), count);
  for (const ibv_wc& completion : done) {
    if (completion.status == IBV_WC_SUCCESS && (completion.opcode & IBV_WC_RECV)) PostReceive();
  }
  return done;
}

int QueuePair::Arm() {
  if (!std::exchange(armed_, true)) {
    if (const int error = ibv_req_notify_cq(queue_.get(), 0)) {
      ThrowCannot("ask for RDMA events", error);
    }
  }
  return channel_->fd;
}

void QueuePair::Disarm() {
  ibv_cq* queue;
  void* context;
  if (!armed_ || Verbs().get_cq_event(channel_.get(), &queue, &context) != 0) return;
  Verbs().ack_cq_events(queue, 1);
  armed_ = false;
}

}  // namespace weft::rdma
