#include "collectives/channel.h"

#include <random>

#include "tests/reference.h"

namespace weft::test {
namespace {

// A link to itself that moves a few bytes at a time, and sometimes none.
class Trickle final : public Link {
 public:
  Trickle(Buffer& wire, unsigned seed) : wire_(wire), random_(seed) {}

  Transport transport() const override { return Transport::kLocal; }

  size_t Send(Bytes head, Bytes body) override {
    const size_t size = std::min(head.size() + body.size(), Some());
    for (size_t i = 0; i < size; ++i) {
      wire_.push_back(i < head.size() ? head[i] : body[i - head.size()]);
    }
    return size;
  }

  Bytes Peek() override {
    return Bytes(wire_).subspan(read_, std::min(wire_.size() - read_, Some()));
  }
  void Consume(size_t size) override { read_ += size; }
  bool BeginWait(bool, std::vector<pollfd>&) override { return false; }
  void CloseSend() override {}

 private:
  size_t Some() { return random_() % 40; }

  Buffer& wire_;
  size_t read_ = 0;
  std::minstd_rand random_;
};

Tag TagOf(uint64_t launch) { return {.launch = {1, launch}}; }

void PushAll(Channel& channel, uint64_t launch, const std::string& label, Bytes data) {
  for (Send send(0, data); !send.complete;) channel.Push(TagOf(launch), label, send);
}

// Completes `receive` from the frames of `launch`, and discards the others, as a rank does.
bool PullAll(Channel& channel, uint64_t launch, Receive& receive) {
  for (int idle = 0; idle < 20 && !receive.complete;) {
    const FrameHeader* header = channel.Incoming();
    const bool moved = header != nullptr &&
                       (header->tag == TagOf(launch) ? channel.Pull(receive) : channel.Discard());
    idle = moved ? 0 : idle + 1;
  }
  return receive.complete;
}

TEST_CASE("frames survive being cut anywhere, even inside an element") {
  for (unsigned seed = 1; seed <= 40; ++seed) {
    Buffer wire;
    Channel channel(std::make_unique<Trickle>(wire, seed));
    const size_t size = 4 * (seed - 1);
    const std::string label(7 * seed, 'x');
    PushAll(channel, 1, label, Noise(1, size));
    PushAll(channel, 1, label, Noise(2, size));
    const size_t label_size = std::min(label.size(), kMaxLabel);
    CHECK_EQ(wire.size(), 2 * (sizeof(FrameHeader) + size) + label_size);

    Buffer out(size), sum(size);
    Receive copy(0, out), add(0, out, out, FindKernel(Reducer::kSum, DType::kU32));
    REQUIRE(PullAll(channel, 1, copy));
    REQUIRE(PullAll(channel, 1, add));
    for (const int stream : {1, 2}) AddWords(sum, Noise(stream, size));
    CHECK(Same(out, sum));
    CHECK_EQ(channel.incoming_label(), label.substr(0, label_size));
    CHECK_EQ(channel.bytes_received(), 2 * size);
  }
}

TEST_CASE("a frame that is given up at any point leaves the stream in step") {
  const Kernel kernel = FindKernel(Reducer::kXor, DType::kU64);
  for (unsigned seed = 1; seed <= 200; ++seed) {
    Buffer wire, out(200);
    Channel channel(std::make_unique<Trickle>(wire, seed));
    for (const uint64_t launch : {1, 2}) {
      const Bytes data = Noise(launch, out.size());
      Buffer doomed(data.begin(), data.end());
      Send send(0, doomed);
      for (unsigned push = 0; push < seed % 17 && !send.complete; ++push) {
        channel.Push(TagOf(launch), Cat("launch ", launch), send);
      }
      channel.AbandonSend(send);
      Receive partial(0, out, out, kernel);
      PullAll(channel, launch, partial);
    }
    PushAll(channel, 3, "launch 3", Noise(3, out.size()));
    const Buffer zeros(out.size());
    Receive receive(0, out, zeros, kernel);
    REQUIRE(PullAll(channel, 3, receive));
    CHECK(Same(out, Noise(3, out.size())));
    CHECK_EQ(channel.incoming_label(), "launch 3");
  }
}

TEST_CASE("a header over the limits is refused") {
  const auto error_for = [](FrameHeader header) {
    Buffer wire(BytesOf(header).begin(), BytesOf(header).end()), out(8);
    Channel channel(std::make_unique<Trickle>(wire, 1));
    Receive receive(0, out);
    return ErrorOf([&] { PullAll(channel, 1, receive); });
  };
  CHECK_MENTIONS(error_for({.magic = 0}), "corrupt");
  CHECK_MENTIONS(error_for({.label_size = kMaxLabel + 1}), "corrupt");
  CHECK_MENTIONS(error_for({.payload_size = kMaxFramePayload + 1}), "corrupt");
  CHECK_MENTIONS(error_for({.payload_size = 9, .tag = TagOf(1)}), "more data");
}

TEST_CASE("fuzz: damaged frames are refused or stay inside the receiver's buffer") {
  Buffer good;
  Channel writer(std::make_unique<Trickle>(good, 1));
  for (const size_t size : {0, 16, 5, 43}) PushAll(writer, 1, Cat("label ", size), Noise(0, size));
  std::mt19937 random(1);
  int refused = 0, completed = 0;
  for (unsigned round = 1; round <= 3000; ++round) {
    Buffer wire = good, guarded(64 + 16);
    for (int flips = 1 + random() % 3; flips > 0; --flips) {
      wire[random() % wire.size()] ^= std::byte(1 << random() % 8);
    }
    if (round % 4 == 0) wire.erase(wire.begin() + random() % wire.size());
    Channel channel(std::make_unique<Trickle>(wire, round));
    const MutableBytes out = MutableBytes(guarded).first(64);
    Receive receive(0, out, out, round % 2 ? FindKernel(Reducer::kSum, DType::kC128) : Kernel{});
    try {
      completed += PullAll(channel, 1, receive);
    } catch (const LinkError&) {
      ++refused;
    }
    REQUIRE_LE(receive.done, out.size());
    REQUIRE(Same(Bytes(guarded).last(16), Buffer(16)));
  }
  CHECK_GT(refused, 100);
  CHECK_GT(completed, 100);
}

}  // namespace
}  // namespace weft::test
