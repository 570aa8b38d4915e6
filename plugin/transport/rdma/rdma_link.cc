// The sender copies a piece into its outgoing ring and writes it to the same place in the peer's
// incoming ring, where it is read in place. Many pieces are on their way at once. Each write
// carries a note, 32 bits that arrive as a completion once the bytes are there.
//
// A piece takes room in the peer's ring and one of its posted receives. The peer gives both back in
// credits, and nothing is sent without them. So the peer's adapter can take every write whether or
// not its process is running, and a slow or frozen peer never troubles the queue pair.
#include "transport/rdma/rdma_link.h"

#include <arpa/inet.h>

namespace weft::rdma {
namespace {

constexpr size_t kLargestPiece = 64 << 10;
// The most pieces that have not been credited.
constexpr int kWindow = 64;
// A credit is due for this part of the ring or of the window.
constexpr int kCreditsPerWindow = 4;
static_assert(kWindow + 2 * kCreditsPerWindow + 1 <= kQueueDepth, "pieces, credits and the end");
// How long closing waits for the last pieces to be acknowledged.
constexpr Duration kFlushLimit = 3s;

struct Note {
  enum Kind : uint32_t { kPiece, kCredit, kEnd };

  static Note Unpack(uint32_t bits) {
    return {Kind(bits >> 30), bits & 0x3fffff, bits >> 22 & 0xff};
  }
  uint32_t Pack() const { return kind << 30 | pieces << 22 | bytes; }

  Kind kind;
  size_t bytes = 0;
  size_t pieces = 0;
};
static_assert(kLargestRing < 1 << 22 && kWindow < 1 << 8);

LinkError Unreachable(const char* why) {
  return LinkError(LinkError::Kind::kUnreachable, "cannot be reached over RDMA any more (", why,
                   ")");
}

class RdmaLink final : public Link {
 public:
  RdmaLink(std::unique_ptr<QueuePair> pair, ConnectionPtr connection)
      : connection_(std::move(connection)),
        pair_(std::move(pair)),
        ring_size_(pair_->ring_size()),
        piece_size_(std::min({kLargestPiece, ring_size_ / 4, pair_->largest_message()})) {}

  ~RdmaLink() override { CloseSend(); }

  Transport transport() const override { return Transport::kRdma; }

  size_t Send(Bytes head, Bytes body) override {
    const size_t offset = sent_ % ring_size_;
    const size_t wanted = std::min({head.size() + body.size(), piece_size_, ring_size_ - offset});
    if (Room() < wanted) Progress();
    const size_t size = std::min(wanted, Room());
    if (size > 0 && !lost_) {
      const size_t of_head = std::min(size, head.size());
      std::byte* const place = pair_->rings().outgoing() + offset;
      std::ranges::copy(body.first(size - of_head),
                        std::ranges::copy(head.first(of_head), place).out);
      sent_ += size;
      ++uncredited_pieces_;
      Post({Note::kPiece, size}, offset, size);
    }
    if (lost_) throw *lost_;
    return size;
  }

  Bytes Peek() override {
    if (arrived_ == consumed_) Progress();
    if (arrived_ == consumed_) {
      if (ended_) throw LinkError::Closed();
      if (lost_) throw *lost_;
    }
    const size_t offset = consumed_ % ring_size_;
    return {pair_->rings().incoming() + offset,
            std::min({arrived_ - consumed_, ring_size_ - offset, piece_size_})};
  }

  void Consume(size_t size) override {
    consumed_ += size;
    owed_.bytes += size;
    GiveCredit();
  }

  bool BeginWait(bool to_send, std::vector<pollfd>& fds) override {
    Guard([&] { fds.push_back({pair_->Arm(), POLLIN, 0}); });
    const bool is_quiet = connection_->BeginWait(false, fds);
    Progress();
    return is_quiet && !lost_ && (to_send ? Room() == 0 : arrived_ == consumed_ && !ended_);
  }

  void EndWait() override {
    pair_->Disarm();
    CheckConnection();
  }

  // Unlike a socket, a queue pair drops what it has not delivered when its process exits. So this
  // waits for the peer's adapter, which is normally a matter of microseconds.
  void CloseSend() override {
    if (std::exchange(closed_, true)) return;
    Post({Note::kEnd});
    const Time deadline = Clock::now() + kFlushLimit;
    while (delivered_ < sent_ && !lost_ && Clock::now() < deadline) {
      std::vector<pollfd> fds;
      BeginWait(true, fds);
      if (delivered_ < sent_) poll(fds.data(), fds.size(), 100);
      EndWait();
    }
  }

 private:
  size_t Room() const {
    if (uncredited_pieces_ == kWindow || outstanding_ >= kWindow) return 0;
    return ring_size_ - (sent_ - std::min(delivered_, credited_));
  }

  void Post(Note note, size_t offset = 0, size_t size = 0) {
    if (lost_) return;
    ++outstanding_;
    Guard([&] { pair_->Write(offset, size, note.Pack()); });
  }

  void GiveCredit() {
    const bool due = owed_.bytes >= ring_size_ / kCreditsPerWindow ||
                     owed_.pieces >= kWindow / kCreditsPerWindow;
    // The queue's last place is kept for the end.
    if (due && outstanding_ < kQueueDepth - 1) Post(std::exchange(owed_, {Note::kCredit}));
  }

  void Progress() {
    Guard([&] {
      for (std::span<const ibv_wc> done; !(done = pair_->Poll()).empty();) {
        for (const ibv_wc& completion : done) Complete(completion);
      }
    });
    GiveCredit();
  }

  void Complete(const ibv_wc& completion) {
    if (completion.status != IBV_WC_SUCCESS) {
      const char* const status = Verbs().wc_status_str(completion.status);
      Lose(completion.status == IBV_WC_RETRY_EXC_ERR
               ? LinkError(LinkError::Kind::kSilent, "has not answered over RDMA (", status, ")")
               : Unreachable(status));
    } else if (completion.opcode & IBV_WC_RECV) {
      Take(Note::Unpack(ntohl(completion.imm_data)));
    } else {
      --outstanding_;
      delivered_ += completion.wr_id;
    }
  }

  void Take(Note note) {
    if (note.kind == Note::kPiece && note.bytes <= ring_size_ - (arrived_ - consumed_)) {
      arrived_ += note.bytes;
      ++owed_.pieces;
    } else if (note.kind == Note::kCredit && note.bytes <= sent_ - credited_ &&
               note.pieces <= uncredited_pieces_) {
      credited_ += note.bytes;
      uncredited_pieces_ -= note.pieces;
    } else if (note.kind == Note::kEnd) {
      ended_ = true;
    } else {
      Lose(LinkError(LinkError::Kind::kProtocol, "sent a corrupt RDMA message"));
    }
  }

  // A fault is kept, not thrown, since what arrived before it is still to be read.
  template <typename Body>
  void Guard(Body body) {
    try {
      body();
    } catch (const RdmaUnavailable& error) {
      Lose(Unreachable(error.what()));
    }
  }

  void Lose(LinkError why) {
    CheckConnection();  // If the peer has died, that is the better explanation.
    if (!lost_) lost_ = std::move(why);
  }

  void CheckConnection() {
    try {
      std::byte unexpected[64];
      if (!lost_) connection_->Read(unexpected);
    } catch (const LinkError& error) {
      lost_ = error;
    }
  }

  ConnectionPtr connection_;
  std::unique_ptr<QueuePair> pair_;
  const size_t ring_size_;
  const size_t piece_size_;

  // Bytes since the start: posted, acknowledged by the peer's adapter, and consumed by the peer.
  uint64_t sent_ = 0;
  uint64_t delivered_ = 0;
  uint64_t credited_ = 0;
  size_t uncredited_pieces_ = 0;
  int outstanding_ = 0;  // Writes of any kind that have not completed.
  bool closed_ = false;

  uint64_t arrived_ = 0;
  uint64_t consumed_ = 0;
  Note owed_{Note::kCredit};
  bool ended_ = false;

  std::optional<LinkError> lost_;
};

}  // namespace

std::unique_ptr<Link> MakeRdmaLink(std::unique_ptr<QueuePair> pair, ConnectionPtr connection) {
  return std::make_unique<RdmaLink>(std::move(pair), std::move(connection));
}

}  // namespace weft::rdma
