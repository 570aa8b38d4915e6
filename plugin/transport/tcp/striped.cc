// The stream is cut into pieces. Each has a header, which gives its size and the connection that
// the next will come on. So the receiver reads one connection at a time, straight to where the
// bytes belong, while later pieces wait in the kernel. Timing decides which connection a piece
// takes, but never the order of the bytes.
//
// An end begins a further connection with a greeting, once it is sure to keep it. Its peer sends no
// piece there before it has read that, so a call that fails at any point loses nothing.
#include "transport/tcp/striped.h"

#include <array>

namespace weft {
namespace {

// A send of this size is worth further connections.
constexpr size_t kLargeSend = 128 << 10;
// A ring may have only one chunk on its way, which must be enough for four connections.
constexpr size_t kPiece = 64 << 10;
constexpr size_t kLonePiece = 1 << 20;
// Smaller messages go back to the first connection, where replies carry the acknowledgements.
constexpr size_t kSmallPiece = 16 << 10;
// Flows speed up and slow down, so a piece that is dealt long before it can leave may end up last.
constexpr int kMostUnsent = 2 * kPiece;
constexpr size_t kLongestHead = 1024;
constexpr std::byte kGreeting[1] = {};

struct PieceHeader {
  uint32_t size : 24;
  uint32_t next : 7;
  uint32_t wants_more : 1;
};
static_assert(sizeof(PieceHeader) == 4);

class StripedLink final : public Link {
 public:
  StripedLink(ConnectionPtr first, std::shared_ptr<Arrivals> arrivals,
              std::function<void()> call_others)
      : arrivals_(std::move(arrivals)), call_others_(std::move(call_others)) {
    stripes_.push_back({{std::move(first), ""}, Stripe::kGreeted});
  }

  Transport transport() const override { return Transport::kTcp; }
  bool PeekCopies() const override { return true; }

  size_t Send(Bytes head, Bytes body) override {
    if (head.size() > kLongestHead) body = std::exchange(head, {});
    if ((head.empty() && body.empty()) || !Flush()) return 0;
    size_t sent;
    if (out_left_ == 0) {
      sent = BeginPiece(head, body);
    } else {
      const Bytes rest = head.empty() ? body : head;
      sent = stripes_[out_].connection->Send({}, rest.first(std::min(rest.size(), out_left_)));
    }
    if (sent > 0 && (out_left_ -= sent) == 0) out_ = out_next_;
    return sent;
  }

  bool Flush() override {
    bool all = true;
    for (Stripe& stripe : stripes_) all &= !stripe.has_sent || stripe.connection->Flush();
    return all;
  }

  bool flushed() const override { return std::ranges::none_of(stripes_, &Stripe::is_behind); }

  Bytes Peek() override {
    return Receiving([&](Connection& connection) {
      const Bytes ready = connection.Peek();
      return ready.first(std::min(ready.size(), in_left_));
    });
  }

  void Consume(size_t size) override {
    if (size == 0) return;
    stripes_[in_].connection->Consume(size);
    Took(size);
  }

  size_t Read(MutableBytes into) override {
    const size_t size = Receiving([&](Connection& connection) {
      return connection.Read(into.first(std::min(into.size(), in_left_)));
    });
    if (size > 0) Took(size);
    return size;
  }

  bool BeginWait(bool to_send, std::vector<pollfd>& fds) override {
    if (!to_send) return stripes_[in_].connection->BeginWait(false, fds);
    const auto behind = std::ranges::find_if(stripes_, &Stripe::is_behind);
    return (behind == stripes_.end() ? stripes_[out_] : *behind).connection->BeginWait(true, fds);
  }

  void CheckHealth() override {
    for (Stripe& stripe : stripes_) {
      if (stripe.has_sent || &stripe == &stripes_[in_]) stripe.connection->CheckHealth();
    }
  }

  void CloseSend() override {
    for (Stripe& stripe : stripes_) {
      if (stripe.connection) stripe.connection->CloseSend();
    }
  }

 private:
  struct Stripe : Arrivals::Arrival {
    enum State { kAbsent, kNew, kGreeted, kFailed };

    bool is_behind() const { return has_sent && !connection->flushed(); }
    // Whether the peer's greeting has come. Throws LinkError.
    bool Hear() {
      std::byte greeting[sizeof(kGreeting)];
      if (state != kGreeted && connection->Read(greeting) > 0) state = kGreeted;
      return state == kGreeted;
    }

    State state = kAbsent;
    bool has_sent = false;
  };

  void CallOthers() {
    if (call_others_) std::exchange(call_others_, nullptr)();
  }

  void TakeArrivals() {
    for (auto& [index, arrival] : arrivals_->Take()) {
      if (index >= std::ssize(stripes_)) stripes_.resize(index + 1);
      stripes_[index] = {std::move(arrival), Stripe::kNew};
      for (const int each : {0, index}) stripes_[each].connection->wire()->LimitUnsent(kMostUnsent);
    }
  }

  // Returns how much of `head` and `body` has gone with the header.
  size_t BeginPiece(Bytes head, Bytes body) {
    const bool is_large = body.size() >= kLargeSend;
    if (is_large) CallOthers();
    const bool spreads = body.size() >= kSmallPiece && HasOthers();
    // A short remainder is not worth a piece of its own.
    const size_t most = spreads ? kPiece + kSmallPiece : kLonePiece;
    if (body.size() >= most) body = body.first(spreads ? kPiece : kLonePiece);
    const size_t size = head.size() + body.size();
    out_next_ = spreads ? LeastBusy(size) : 0;
    const PieceHeader header{static_cast<uint32_t>(size), out_next_, is_large};
    std::array<std::byte, sizeof(header) + kLongestHead> joined;
    std::ranges::copy(head, std::ranges::copy(BytesOf(header), joined.begin()).out);
    stripes_[out_].has_sent = true;
    const size_t sent =
        stripes_[out_].connection->Send(Bytes(joined).first(sizeof(header) + head.size()), body);
    if (sent == 0) return 0;
    out_left_ = size;
    return sent - sizeof(header);
  }

  bool HasOthers() {
    TakeArrivals();
    int greeted = 0;
    for (Stripe& stripe : stripes_) {
      try {
        if (stripe.state == Stripe::kNew) stripe.Hear();
      } catch (const LinkError&) {
        stripe.state = Stripe::kFailed;  // If the peer does send on it, reading throws again.
      }
      greeted += stripe.state == Stripe::kGreeted;
    }
    return greeted > 1;
  }

  // The connection with the least on its way, once the current one has taken `size` more. Those
  // that are about equal take turns.
  uint32_t LeastBusy(size_t size) const {
    uint32_t best = out_;
    uint64_t least = UINT64_MAX;
    for (size_t step = 1; step <= stripes_.size() && least > 0; ++step) {
      const uint32_t index = (out_ + step) % stripes_.size();
      if (stripes_[index].state != Stripe::kGreeted) continue;
      const uint64_t load = stripes_[index].connection->wire()->Outstanding() / kSmallPiece +
                            (index == out_ ? size / kSmallPiece : 0);
      if (load < least) best = index, least = load;
    }
    return best;
  }

  // Calls `read` on the connection whose turn it is, if its piece has begun.
  template <typename Reader>
  std::invoke_result_t<Reader, Connection&> Receiving(Reader read) {
    try {
      if (in_left_ == 0 && !ReadHeader()) return {};
      return read(*stripes_[in_].connection);
    } catch (const LinkError& error) {
      const std::string& where = stripes_[in_].where;
      if (where.empty() || error.kind() != LinkError::Kind::kDamaged) throw;
      throw LinkError(error.kind(), error.what(), ", on the connection ", where);
    }
  }

  bool ReadHeader() {
    if (!stripes_[in_].Hear()) return false;
    while (in_header_size_ < sizeof(in_header_)) {
      const size_t got =
          stripes_[in_].connection->Read(MutableBytesOf(in_header_).subspan(in_header_size_));
      if (got == 0) return false;
      in_header_size_ += got;
    }
    const auto has_next = [&] {
      return in_header_.next < stripes_.size() && stripes_[in_header_.next].connection;
    };
    if (!has_next()) TakeArrivals();
    if (!has_next() || in_header_.size == 0) {
      throw LinkError(LinkError::Kind::kProtocol, "sent a corrupt frame");
    }
    if (in_header_.wants_more) CallOthers();
    in_header_size_ = 0;
    in_left_ = in_header_.size;
    return true;
  }

  void Took(size_t size) {
    if ((in_left_ -= size) == 0) in_ = in_header_.next;
  }

  const std::shared_ptr<Arrivals> arrivals_;
  std::function<void()> call_others_;
  std::vector<Stripe> stripes_;

  // The connection of the current piece in each direction, and what is left of that piece.
  uint32_t out_ = 0, in_ = 0;
  size_t out_left_ = 0, in_left_ = 0;
  uint32_t out_next_ = 0;
  PieceHeader in_header_{};
  size_t in_header_size_ = 0;
};

}  // namespace

void Arrivals::Add(int index, Arrival arrival) {
  // Held while it greets, so that a piece that names this connection always finds it here.
  std::lock_guard lock(mutex_);
  if (index < 1 || index >= kMostConnections || std::ranges::count(known_, index) > 0) {
    throw LinkError(LinkError::Kind::kProtocol, "called for connection ", index, " of a link");
  }
  if (arrival.connection->Send({}, kGreeting) == 0) throw LinkError::Reset();
  known_.push_back(index);
  waiting_[index] = std::move(arrival);
}

std::map<int, Arrivals::Arrival> Arrivals::Take() {
  std::lock_guard lock(mutex_);
  return std::exchange(waiting_, {});
}

std::unique_ptr<Link> MakeStripedLink(ConnectionPtr first, std::shared_ptr<Arrivals> arrivals,
                                      std::function<void()> call_others) {
  return std::make_unique<StripedLink>(std::move(first), std::move(arrivals),
                                       std::move(call_others));
}

}  // namespace weft
