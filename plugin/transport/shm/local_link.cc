// A link between devices of one process. A large message is lent: its slot has only its address,
// and the reader reads the writer's own buffer.
//
// One loan is out at a time. Its state is a word with the slot's number, the bytes taken so far,
// and a bit for while the reader is at them. A writer that gives up clears the word when that bit
// is off, and may then free its buffer.
#include <thread>
#include <utility>

#include "transport/shm/cell_link.h"
#include "transport/shm/memory_links.h"

namespace weft {
namespace {

// Below this size, copying costs less than waiting for the reader, and then taking the buffer back
// from its cache.
constexpr size_t kSmallestLoan = 64 << 10;
// The reader tells the writer, and attends to its other links, after this much.
constexpr size_t kBorrowedAtOnce = 256 << 10;
constexpr uint64_t kReading = 1u << 31, kOut = 1u << 30, kTaken = kOut - 1;

uint64_t NewLoan(uint32_t number) { return uint64_t{number} << 32 | kOut; }

class LocalLink final : public CellLink {
 public:
  LocalLink(std::shared_ptr<Memory> memory, int side, std::shared_ptr<Waker> peer)
      : CellLink(std::move(memory), side), peer_(std::move(peer)) {}

  Transport transport() const override { return Transport::kLocal; }

  size_t Lend(Bytes head, Bytes body) override {
    if (counted_ < lent_) return CountTaken(out_.loan.load(std::memory_order_acquire));
    if (body.size() < kSmallestLoan) return Send(head, body);
    if (head.size() + sizeof(body) > sizeof(Slot::bytes)) return Send(head, {});
    Slot* const slot = FreeSlot();
    if (slot == nullptr) return Send(head, body);
    body = body.first(std::min<size_t>(body.size(), kTaken));
    lent_ = body.size();
    counted_ = 0;
    out_.loan.store(NewLoan(next_number()), std::memory_order_release);
    Copy(head, slot->bytes);
    Copy(BytesOf(body), MutableBytes(slot->bytes).subspan(head.size()));
    slot->size = head.size();
    slot->cell = Slot::kLoan;
    Publish(*slot);
    return head.size();
  }

  size_t Recall() override {
    if (counted_ == lent_) return 0;
    uint64_t state = out_.loan.load();
    while (!out_.loan.compare_exchange_strong(state &= ~kReading, 0)) std::this_thread::yield();
    const size_t taken = CountTaken(state);
    lent_ = counted_;
    return taken;
  }

  bool BeginWait(bool to_send, std::vector<pollfd>& fds) override {
    const bool sleeps = CellLink::BeginWait(to_send, fds);
    return to_send && counted_ < lent_ ? (out_.loan.load() & kTaken) == counted_ : sleeps;
  }

 private:
  void WakePeer() override { peer_->Wake(); }

  size_t CountTaken(uint64_t state) {
    return (state & kTaken) - std::exchange(counted_, state & kTaken);
  }

  Bytes Borrow(const Slot& slot) override {
    Bytes body;
    std::memcpy(&body, slot.bytes + slot.size, sizeof(body));
    const uint64_t loan = NewLoan(slot.number.load(std::memory_order_relaxed));
    if ((borrowed_ & ~kTaken) != loan) borrowed_ = loan;
    body = body.subspan(borrowed_ & kTaken);
    uint64_t expected = borrowed_;
    if (body.empty() || !in_.loan.compare_exchange_strong(expected, borrowed_ | kReading)) {
      borrowed_ = 0;
      return {};
    }
    is_borrowing_ = true;
    return body.first(std::min(body.size(), kBorrowedAtOnce));
  }

  void GiveBack(size_t size) override {
    if (!std::exchange(is_borrowing_, false)) return;
    in_.loan.store(borrowed_ += size);
    WakeWriter();
  }

  const std::shared_ptr<Waker> peer_;
  size_t lent_ = 0;
  size_t counted_ = 0;     // How much of that Lend has said to be taken.
  uint64_t borrowed_ = 0;  // The state of the incoming loan, as this side left it.
  bool is_borrowing_ = false;
};

}  // namespace

std::pair<std::unique_ptr<Link>, std::unique_ptr<Link>> MakeLocalLinks(
    std::shared_ptr<Waker> first, std::shared_ptr<Waker> second) {
  const std::shared_ptr<CellLink::Memory> memory = CellLink::Map();
  return {std::make_unique<LocalLink>(memory, 0, std::move(second)),
          std::make_unique<LocalLink>(memory, 1, std::move(first))};
}

}  // namespace weft
