#include "job/status.h"

#include <atomic>

#include "base/log.h"
#include "job/codec.h"
#include "transport/socket.h"

namespace weft {
namespace {

constexpr uint32_t kMaxStatusSize = 64 << 20;
// The most time that one caller may hold up the listener.
constexpr Duration kSendLimit = 2s;

std::atomic<StackSource> stack_source{nullptr};

}  // namespace

void SetStackSource(StackSource source) { stack_source = source; }

std::optional<Stacks> TakeStacks() {
  try {
    if (const StackSource source = stack_source) return source();
  } catch (...) {
    Log(LogLevel::kWarning, "cannot read Python's stacks: ", CurrentError().what());
  }
  return std::nullopt;
}

RankStatus MakeRankStatus(int device, int lane, EngineStatus engine, const Stall& stall) {
  RankStatus rank{device, lane, std::move(engine)};
  if (rank.engine.current == stall.tag.collective()) {
    rank.waiting_for = stall.peers;
    rank.waited_ms = stall.waited_ms;
  }
  return rank;
}

void SendStatus(Connection& connection, NodeStatus status) {
  Encoder encoder;
  encoder.Write(status);
  const std::vector<std::byte> bytes = encoder.Finish();
  const DeadlineCheck check_deadline = GiveUpAfter(kSendLimit);
  connection.SendAll(BytesOf(static_cast<uint32_t>(bytes.size())), check_deadline);
  connection.SendAll(bytes, check_deadline);
}

NodeStatus QueryStatus(const std::string& address, int port, const Security& security,
                       Duration limit, bool with_stacks) {
  const DeadlineCheck check_deadline = GiveUpAfter(limit);
  Hello hello{.purpose = with_stacks ? Purpose::kStacks : Purpose::kStatus};
  const ConnectionPtr connection = Call([&] { return ConnectTcp(address, port, check_deadline); },
                                        hello, security, check_deadline);
  uint32_t size;
  connection->ReceiveAll(MutableBytesOf(size), check_deadline);
  if (size > kMaxStatusSize) {
    throw LinkError(LinkError::Kind::kProtocol, "sent a status of ", size, " bytes");
  }
  std::vector<std::byte> bytes(size);
  connection->ReceiveAll(bytes, check_deadline);
  Decoder decoder(bytes, "status");
  NodeStatus status = decoder.Next<NodeStatus>();
  decoder.Finish();
  return status;
}

}  // namespace weft
