// What the links through memory share. Each direction has a queue of slots. A slot holds a few
// bytes itself, and may name a cell that holds more.
//
// Both directions use one set of cells. A reader keeps the cell that it has just emptied, to fill
// it next, and gives the writer another. Writing to memory that is in another core's cache costs as
// much as reading from it, so this way the bytes cross between caches once and not twice.
#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "transport/link.h"

namespace weft {

// A side that is about to sleep sets its flag and then looks again; the other side makes its change
// and then looks at the flag. With sequential consistency one sees the other.
class CellLink : public Link {
 public:
  // Two cache lines, because x86 fetches lines in pairs.
  static constexpr size_t kApart = 128;
  static constexpr uint32_t kSlots = 64;
  // Handing over a cell costs as much as copying 16 KiB. Larger ones would not stay in the cache.
  static constexpr size_t kCellSize = 256 << 10;
  static constexpr uint32_t kCellsEach = 4;

  // The cells that a reader has given to the writer.
  struct alignas(8) Returns {
    uint32_t count;
    uint32_t latest;  // Four bits each, with the last one lowest.
  };

  struct alignas(kApart) Slot {
    static constexpr uint8_t kNoCell = 15, kLoan = 14;

    std::atomic<uint32_t> number;  // From 1. It is written last.
    uint32_t cell_size : 20;
    uint32_t cell : 4;
    uint32_t size : 8;
    Returns returns;  // The other direction's, which saves its writer a cache miss.
    std::byte bytes[2 * kApart - 16];
  };

  struct Direction {
    Slot slots[kSlots];
    alignas(kApart) std::atomic<uint32_t> slots_read;
    std::atomic<Returns> returns;
    alignas(kApart) std::atomic<bool> reader_asleep;
    std::atomic<bool> writer_asleep;
    std::atomic<bool> closed;
    alignas(kApart) std::atomic<uint64_t> loan;  // See local_link.cc.
  };

  // All zeros is a new link.
  struct Memory {
    Direction directions[2];
    alignas(4096) std::byte cells[2 * kCellsEach][kCellSize];
  };

  // With no `fd`, it is private to this process.
  static std::shared_ptr<Memory> Map(int fd = -1);

  CellLink(std::shared_ptr<Memory> memory, int side);

  size_t Send(Bytes head, Bytes body) override;
  Bytes Peek() override;
  void Consume(size_t size) override;
  size_t Read(MutableBytes into) override;
  bool BeginWait(bool to_send, std::vector<pollfd>& fds) override;
  void EndWait() override;
  void CloseSend() override;

 protected:
  virtual void WakePeer() = 0;
  // For a slot that is a kLoan, once its own bytes are consumed. An empty Borrow ends the loan.
  virtual Bytes Borrow(const Slot&) { return {}; }
  virtual void GiveBack(size_t) {}

  // Null if they are all in use.
  Slot* FreeSlot();
  uint32_t next_number() const { return written_ + 1; }
  void Publish(Slot& slot);
  void WakeWriter();

  const std::shared_ptr<Memory> memory_;
  Direction& out_;
  Direction& in_;
  bool peer_gone_ = false;

 private:
  bool HasCell();
  void Collect(Returns returns);
  bool OpenSlot();
  void CloseSlot();

  uint32_t written_ = 0;
  uint32_t peer_read_ = 0;  // As last seen. Looking again costs a cache miss.
  bool wants_cell_ = false;

  // This side's empty cells, from the coldest to the hottest.
  std::array<uint8_t, kCellsEach> empty_;
  uint32_t coldest_ = 0;
  uint32_t empty_count_ = kCellsEach;
  uint32_t cells_collected_ = 0;
  uint32_t cells_owed_ = 0;  // Hot ones that it has sent, and not yet kept others for.
  Returns returns_{};

  uint32_t read_ = 0;
  const Slot* reading_ = nullptr;
  uint8_t cell_ = Slot::kNoCell;
  Bytes ready_;  // What is left of that slot's own bytes, or of its cell's,
  Bytes later_;  // and its cell's while they have yet to be reached.
};

}  // namespace weft
