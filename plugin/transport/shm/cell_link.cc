#include "transport/shm/cell_link.h"

#include <sys/mman.h>

#include <cerrno>
#include <numeric>
#include <utility>

namespace weft {
namespace {

// All of its lines at once, or the rest would cost another miss.
void Fetch(const CellLink::Slot& slot) {
  for (size_t at = 0; at < sizeof(slot); at += 64) __builtin_prefetch(&BytesOf(slot)[at]);
}

}  // namespace

std::shared_ptr<CellLink::Memory> CellLink::Map(int fd) {
  void* memory = mmap(nullptr, sizeof(Memory), PROT_READ | PROT_WRITE,
                      fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0);
  if (memory == MAP_FAILED) {
    throw Error(Code::kResourceExhausted, "cannot map memory for a link: ", ErrnoText(errno));
  }
  return {static_cast<Memory*>(memory), [](Memory* mapped) { munmap(mapped, sizeof(Memory)); }};
}

CellLink::CellLink(std::shared_ptr<Memory> memory, int side)
    : memory_(std::move(memory)),
      out_(memory_->directions[side]),
      in_(memory_->directions[1 - side]) {
  std::iota(empty_.begin(), empty_.end(), side * kCellsEach);
}

CellLink::Slot* CellLink::FreeSlot() {
  if (written_ - peer_read_ >= kSlots) peer_read_ = out_.slots_read.load();
  return written_ - peer_read_ >= kSlots ? nullptr : &out_.slots[written_ % kSlots];
}

bool CellLink::HasCell() {
  if (empty_count_ == 0) Collect(out_.returns.load());
  return empty_count_ > 0;
}

void CellLink::Collect(Returns returns) {
  uint32_t fresh = returns.count - cells_collected_;
  if (fresh > kCellsEach - empty_count_) return;  // Older than what it has heard since.
  cells_collected_ = returns.count;
  for (empty_count_ += fresh; fresh-- > 0;) {
    empty_[--coldest_ % kCellsEach] = (returns.latest >> 4 * fresh) % std::size(memory_->cells);
  }
}

void CellLink::Publish(Slot& slot) {
  slot.returns = returns_;
  slot.number.store(++written_);
  // The answer is often there already.
  Fetch(in_.slots[read_ % kSlots]);
  if (out_.reader_asleep.load() && out_.reader_asleep.exchange(false)) WakePeer();
}

size_t CellLink::Send(Bytes head, Bytes body) {
  if (head.empty() && body.empty()) return 0;
  // A body starts its cell, so that its elements are aligned there.
  if (head.size() > sizeof(Slot::bytes)) body = std::exchange(head, {});
  wants_cell_ = head.size() + body.size() > sizeof(Slot::bytes);
  Slot* const slot = FreeSlot();
  if (slot == nullptr || (wants_cell_ && !HasCell())) {
    if (peer_gone_) throw LinkError::Closed();
    return 0;
  }
  body = body.first(std::min(body.size(), kCellSize));
  const uint8_t cell =
      wants_cell_ ? empty_[(coldest_ + --empty_count_) % kCellsEach] : Slot::kNoCell;
  // The reader is polling the slot, so that is written all at once, after the cell.
  Copy(body, wants_cell_ ? memory_->cells[cell] : MutableBytes(slot->bytes).subspan(head.size()));
  Copy(head, slot->bytes);
  slot->size = head.size() + (wants_cell_ ? 0 : body.size());
  slot->cell = cell;
  slot->cell_size = body.size();
  cells_owed_ = std::min(cells_owed_ + wants_cell_, kCellsEach);
  Publish(*slot);
  return head.size() + body.size();
}

bool CellLink::OpenSlot() {
  const Slot& slot = in_.slots[read_ % kSlots];
  Fetch(slot);
  const bool ended = peer_gone_ || in_.closed.load(std::memory_order_acquire);
  if (slot.number.load(std::memory_order_acquire) != read_ + 1) {
    if (ended) throw LinkError::Closed();
    return false;
  }
  reading_ = &slot;
  cell_ = slot.cell;
  Collect(slot.returns);
  ready_ = Bytes(slot.bytes).first(std::min<size_t>(slot.size, sizeof(slot.bytes)));
  if (cell_ < std::size(memory_->cells)) {
    later_ = Bytes(memory_->cells[cell_]).first(std::min<size_t>(slot.cell_size, kCellSize));
    __builtin_prefetch(later_.data());
  }
  return true;
}

void CellLink::CloseSlot() {
  reading_ = nullptr;
  // A writer waits for a slot only when all are in use, so it can be told of many at a time.
  if (++read_ % (kSlots / 4) == 0) {
    in_.slots_read.store(read_);
    WakeWriter();
  }
  if (cell_ >= std::size(memory_->cells)) return;
  if (cells_owed_ > 0 && HasCell()) {
    --cells_owed_;
    const uint8_t coldest = empty_[coldest_ % kCellsEach];
    empty_[(coldest_++ + empty_count_) % kCellsEach] = std::exchange(cell_, coldest);
  }
  in_.returns.store(returns_ = {returns_.count + 1, returns_.latest << 4 | cell_});
  WakeWriter();
}

void CellLink::WakeWriter() {
  if (in_.writer_asleep.load() && in_.writer_asleep.exchange(false)) WakePeer();
}

Bytes CellLink::Peek() {
  while (ready_.empty() && (reading_ != nullptr || OpenSlot())) {
    if (!ready_.empty() || !(ready_ = std::exchange(later_, {})).empty()) break;
    if (const Bytes lent = cell_ == Slot::kLoan ? Borrow(*reading_) : Bytes(); !lent.empty()) {
      return lent;
    }
    CloseSlot();
  }
  return ready_;
}

void CellLink::Consume(size_t size) {
  if (ready_.empty()) return GiveBack(size);
  ready_ = ready_.subspan(size);
  if (ready_.empty() && later_.empty() && cell_ != Slot::kLoan) CloseSlot();
}

size_t CellLink::Read(MutableBytes into) {
  const Bytes ready = CellLink::Peek();
  if (ready.empty()) return 0;
  const size_t size = std::min(ready.size(), into.size());
  Copy(ready.first(size), into);
  CellLink::Consume(size);
  return size;
}

bool CellLink::BeginWait(bool to_send, std::vector<pollfd>&) {
  (to_send ? out_.writer_asleep : in_.reader_asleep).store(true);
  if (peer_gone_) return false;
  if (to_send) return FreeSlot() == nullptr || (wants_cell_ && !HasCell());
  return in_.slots[read_ % kSlots].number.load() != read_ + 1 && !in_.closed.load();
}

void CellLink::EndWait() {
  out_.writer_asleep.store(false, std::memory_order_relaxed);
  in_.reader_asleep.store(false, std::memory_order_relaxed);
}

void CellLink::CloseSend() {
  out_.closed.store(true);
  WakePeer();
}

}  // namespace weft
