#include "job/notice.h"

#include <cstring>

#include "job/codec.h"
#include "transport/resumer.h"

namespace weft {

void Fields(Stall& stall, auto&& field) {
  field("device", stall.device);
  field("waited_ms", stall.waited_ms);
  field("tag", stall.tag);
  field("label", stall.label);
  field("peers", stall.peers);
  field("started", stall.started);
}

namespace notice {

void Fields(Beat& beat, auto&& field) { field("stalls", beat.stalls); }

void Fields(Verdict& verdict, auto&& field) { field("blames", verdict.blames); }

void Fields(Failure& failure, auto&& field) {
  field("code", failure.code);
  field("cause", failure.cause);
}

void Fields(Abort& abort, auto&& field) {
  field("launch", abort.launch);
  field("cause", abort.cause);
}

void Fields(Lost& lost, auto&& field) {
  field("process", lost.process);
  field("cause", lost.cause);
}

}  // namespace notice

namespace {

template <size_t kIndex = 0>
Notice Empty(size_t index) {
  if constexpr (kIndex == std::variant_size_v<Notice>) {
    throw LinkError(LinkError::Kind::kProtocol, "sent a notice of an unknown kind");
  } else {
    return index == kIndex ? Notice(std::in_place_index<kIndex>) : Empty<kIndex + 1>(index);
  }
}

}  // namespace

// A notice is its index in the variant, and then its body.
std::vector<std::byte> Encode(Notice notice) {
  Encoder encoder(kMaxCause);
  const uint8_t index = notice.index();
  encoder.Write(index);
  std::visit([&](auto& body) { encoder.Write(body); }, notice);
  return encoder.Finish();
}

Notice Decode(Bytes bytes) {
  Decoder decoder(bytes, "notice");
  Notice notice = Empty(decoder.Next<uint8_t>());
  std::visit([&](auto& body) { decoder.Read(body); }, notice);
  decoder.Finish();
  return notice;
}

NoticeStream::NoticeStream(ConnectionPtr connection, std::shared_ptr<Waker> waker)
    : connection_(std::move(connection)) {
  connection_->wire()->SetWaker(std::move(waker));
}

LinkError NoticeStream::WhyEnded(Time heard) {
  const LinkError error = CurrentLinkError();
  // A reset that follows a silence is as likely to be from a host that has started again.
  const bool was_silent = Clock::now() - heard > kResumeLimit + 2 * kSilentAfter;
  return error.kind() == LinkError::Kind::kCut && was_silent ? LinkError::Vanished() : error;
}

pollfd NoticeStream::Watch() const {
  return connection_->wire()->Watch(has_output() ? POLLIN | POLLOUT : POLLIN);
}

void NoticeStream::Post(const Notice& notice) {
  const std::vector<std::byte> body = Encode(notice);
  const uint32_t size = body.size();
  for (const Bytes part : {BytesOf(size), Bytes(body)}) {
    output_.insert(output_.end(), part.begin(), part.end());
  }
}

void NoticeStream::Flush() {
  output_.erase(output_.begin(), output_.begin() + connection_->Send({}, output_));
}

void NoticeStream::TryToFlush() {
  try {
    Flush();
  } catch (const LinkError&) {
    // The peer will learn of it by the connection's end.
  }
}

std::optional<Notice> NoticeStream::Next() {
  for (;;) {
    if (uint32_t size; input_.size() >= sizeof(size)) {
      std::memcpy(&size, input_.data(), sizeof(size));
      if (size > kMaxNoticeSize)
        throw LinkError(LinkError::Kind::kProtocol, "sent a notice of ", size, " bytes");
      if (input_.size() >= sizeof(size) + size) {
        Notice notice = Decode(Bytes(input_).subspan(sizeof(size), size));
        input_.erase(input_.begin(), input_.begin() + sizeof(size) + size);
        return notice;
      }
    }
    std::byte more[4096];
    const size_t got = connection_->Read(more);
    if (got == 0) return std::nullopt;
    input_.insert(input_.end(), more, more + got);
  }
}

}  // namespace weft
