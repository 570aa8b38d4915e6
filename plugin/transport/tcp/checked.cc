// Bytes travel in records, each a header and then up to four blocks of data. The header has each
// block's checksum, and one of its own so that a damaged size is not waited for. An empty record
// ends the stream.
//
// The sender sums a record just before the kernel copies it, and the receiver just after, so both
// find the bytes in the cache.
#include "transport/tcp/checked.h"

#include "base/crc32c.h"

namespace weft {
namespace {

// A ring can pass a block on only when it has all come, so this is well under a ring's chunk.
constexpr size_t kSummed = 64 << 10;
constexpr size_t kMaxRecord = 4 * kSummed;
// A read fetches this far ahead, so that a small record costs one system call.
constexpr size_t kReadAhead = 8 << 10;

struct RecordHeader {
  uint32_t OwnSum() const { return Crc32c(BytesOf(*this).first(offsetof(RecordHeader, own_sum))); }

  uint32_t size : 31;
  uint32_t has_sums : 1;
  uint32_t sums[kMaxRecord / kSummed];
  uint32_t own_sum;
};
constexpr size_t kHeader = sizeof(RecordHeader);
static_assert(kHeader == 24);

class CheckedConnection final : public Connection {
 public:
  using Connection::Connection;
  ~CheckedConnection() override { CloseSend(); }

  void Settle() override { read_ahead_ = kReadAhead; }
  void SkipChecksums() override { sums_ = false; }

  size_t Send(Bytes head, Bytes body) override {
    if (!Flush()) return 0;
    if (head.size() > kReadAhead) body = std::exchange(head, {});
    body = body.first(std::min(body.size(), kMaxRecord));
    const size_t size = head.size() + body.size();
    if (size == 0) return 0;
    if (head.empty() || size <= kReadAhead) {
      const RecordHeader header = HeaderOf(head, body);
      wire()->Send(std::array{BytesOf(header), head, body});
    } else {
      // A large body has a record to itself, so that it can be read straight to its place.
      const RecordHeader first = HeaderOf(head, {}), second = HeaderOf({}, body);
      wire()->Send(std::array{BytesOf(first), head, BytesOf(second), body});
    }
    return size;
  }

  void CloseSend() override {
    if (std::exchange(closed_, true) || read_ahead_ == 0) return;
    const RecordHeader header = HeaderOf({}, {});
    const Bytes part = BytesOf(header);
    try {
      wire()->Send({&part, 1});
    } catch (const Error&) {
      // There is nobody left to tell.
    }
  }

  Bytes Peek() override {
    if (ready_.empty() && FetchHeader() && Fetch(NextBlock(), left_)) {
      ready_ = Check(Bytes(staging_).subspan(begin_, staged()));
      begin_ += ready_.size();
    }
    return ready_;
  }

  void Consume(size_t size) override { ready_ = ready_.subspan(size); }

  size_t Read(MutableBytes into) override {
    if (ready_.empty()) {
      if (!FetchHeader()) return 0;
      const size_t size = into.size() >= left_ ? left_ : into.size() / kSummed * kSummed;
      if (size > kReadAhead && staged() < NextBlock()) return ReadInPlace(into.first(size));
    }
    return Link::Read(into);
  }

 private:
  // `head` is empty, or the whole is one block.
  RecordHeader HeaderOf(Bytes head, Bytes body) const {
    RecordHeader header{static_cast<uint32_t>(head.size() + body.size()), sums_, {}, 0};
    for (size_t at = 0; sums_ && at < header.size; at += kSummed) {
      const Bytes block = body.subspan(at, std::min(body.size() - at, kSummed));
      header.sums[at / kSummed] = Crc32c(block, Crc32c(head));
    }
    header.own_sum = header.OwnSum();
    return header;
  }

  size_t staged() const { return end_ - begin_; }
  size_t NextBlock() const { return std::min(left_, kSummed); }

  bool HasInput() const override {
    return !ready_.empty() || ended_ || staged() >= (left_ > 0 ? NextBlock() : kHeader);
  }

  // Has `staging_` hold room for `size` bytes from `begin_` on.
  void MakeRoom(size_t size) {
    if (staged() == 0) begin_ = end_ = 0;
    if (begin_ + size <= staging_.size()) return;
    if (begin_ > 0) std::memmove(staging_.data(), staging_.data() + begin_, staged());
    end_ -= std::exchange(begin_, 0);
    if (size > staging_.size()) staging_.resize(size);
  }

  void Stage(Bytes bytes) {
    MakeRoom(staged() + bytes.size());
    std::ranges::copy(bytes, staging_.begin() + end_);
    end_ += bytes.size();
  }

  // Returns whether `least` bytes are staged. The record has `most`.
  bool Fetch(size_t least, size_t most) {
    if (staged() >= least) return true;
    MakeRoom(most += read_ahead_);
    end_ += wire()->Receive({staging_.data() + end_, most - staged()});
    return staged() >= least;
  }

  bool FetchHeader() {
    if (ended_) throw *ended_;
    if (left_ > 0) return true;
    if (!Fetch(kHeader, kHeader)) return false;
    std::memcpy(&header_, staging_.data() + begin_, kHeader);
    if (header_.own_sum != header_.OwnSum() || header_.size > kMaxRecord) {
      throw ended_.emplace(LinkError::Kind::kDamaged, "the checksum of a header is wrong");
    }
    if (header_.size == 0) throw ended_.emplace(LinkError::Closed());
    begin_ += kHeader;
    left_ = header_.size;
    return true;
  }

  // Returns the whole blocks of this record that `data` begins with.
  Bytes Check(Bytes data) {
    size_t size = 0;
    for (size_t block; (block = NextBlock()) > 0 && size + block <= data.size(); size += block) {
      const uint32_t sum = header_.sums[(header_.size - left_) / kSummed];
      if (header_.has_sums && Crc32c(data.subspan(size, block)) != sum) {
        throw ended_.emplace(LinkError::Kind::kDamaged, "the checksum of a frame is wrong");
      }
      left_ -= block;
    }
    return data.first(size);
  }

  // Saves a copy. A block that has not all come is staged, since the next call may have another
  // place for it.
  size_t ReadInPlace(MutableBytes into) {
    const size_t had = staged();
    const MutableBytes rest = into.subspan(had);
    std::byte next[kHeader];
    const size_t got = wire()->Receive(rest, MutableBytes(next).first(read_ahead_ ? kHeader : 0));
    const size_t size = had + std::min(got, rest.size());
    if (size < NextBlock()) return Stage(rest.first(got)), 0;
    std::copy_n(staging_.begin() + std::exchange(begin_, end_), had, into.begin());
    const size_t whole = Check(into.first(size)).size();
    Stage(into.subspan(whole, size - whole));
    Stage(Bytes(next).first(had + got - size));
    return whole;
  }

  bool sums_ = true;
  bool closed_ = false;
  size_t read_ahead_ = 0;

  // What has left the socket, and has yet to be checked, is from `begin_` to `end_`.
  std::vector<std::byte> staging_;
  size_t begin_ = 0, end_ = 0;
  RecordHeader header_{};
  size_t left_ = 0;  // Of that record's data, to be checked.
  Bytes ready_;
  std::optional<LinkError> ended_;
};

}  // namespace

ConnectionPtr MakeCheckedConnection(Fd socket) {
  return std::make_unique<CheckedConnection>(std::move(socket));
}

}  // namespace weft
