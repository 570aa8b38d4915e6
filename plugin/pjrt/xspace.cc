#include "pjrt/xspace.h"

#include <map>

namespace weft::pjrt {
namespace {

// Just enough of protobuf's encoding to spare the plugin a second copy of that library.
struct Message {
  Message& Varint(uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    bytes += static_cast<char>(value);
    return *this;
  }
  Message& Number(int field, uint64_t value) { return Varint(field << 3).Varint(value); }
  Message& Text(int field, const std::string& text) {
    Varint(field << 3 | 2).Varint(text.size()).bytes += text;
    return *this;
  }
  Message& Child(int field, const Message& child) { return Text(field, child.bytes); }

  std::string bytes;
};

// Field numbers of xplane.proto.
constexpr int kSpacePlanes = 1;
constexpr int kId = 1, kName = 2;  // Of planes, lines and both kinds of metadata.
constexpr int kPlaneLines = 3, kPlaneEventMetadata = 4, kPlaneStatMetadata = 5;
constexpr int kLineTimestampNs = 3, kLineEvents = 4;
constexpr int kEventOffsetPs = 2, kEventDurationPs = 3, kEventStats = 4;
constexpr int kStatUnsigned = 3, kStatText = 5;
constexpr int kMapKey = 1, kMapValue = 2;

enum Stat { kBytes = 1, kTransport, kCollective };

Message Metadata(int id, const std::string& name) {
  return Message()
      .Number(kMapKey, id)
      .Child(kMapValue, Message().Number(kId, id).Text(kName, name));
}

Message Plane(int device, const std::vector<const Record*>& records) {
  const Time origin = records.front()->start;
  const auto wall_origin = std::chrono::system_clock::now() - (Clock::now() - origin);
  Message line;
  line.Number(kId, 1).Text(kName, "Collectives");
  line.Number(kLineTimestampNs, wall_origin.time_since_epoch() / 1ns);
  for (const Record* record : records) {
    Message event;
    event.Number(kId, static_cast<int>(record->tag.kind) + 1)
        .Number(kEventOffsetPs, (record->start - origin) / 1ns * 1000)
        .Number(kEventDurationPs, (record->end - record->start) / 1ns * 1000)
        .Child(kEventStats, Message().Number(kId, kBytes).Number(kStatUnsigned, record->tag.bytes))
        .Child(kEventStats,
               Message().Number(kId, kTransport).Text(kStatText, record->TransportNames()))
        .Child(kEventStats, Message().Number(kId, kCollective).Text(kStatText, record->label));
    line.Child(kLineEvents, event);
  }
  Message plane;
  plane.Number(kId, device)
      .Text(kName, Cat("/device:CUSTOM:weft:", device))
      .Child(kPlaneLines, line);
  for (int kind = 0; kind <= static_cast<int>(OpKind::kBarrier); ++kind) {
    plane.Child(kPlaneEventMetadata, Metadata(kind + 1, Name(static_cast<OpKind>(kind))));
  }
  return plane.Child(kPlaneStatMetadata, Metadata(kBytes, "bytes"))
      .Child(kPlaneStatMetadata, Metadata(kTransport, "transport"))
      .Child(kPlaneStatMetadata, Metadata(kCollective, "collective"));
}

}  // namespace

std::string EncodeXSpace(const std::vector<Record>& records) {
  std::map<int, std::vector<const Record*>> by_device;
  for (const Record& record : records) by_device[record.device].push_back(&record);
  Message space;
  for (auto& [device, own] : by_device) {
    std::ranges::sort(own, {}, &Record::start);
    space.Child(kSpacePlanes, Plane(device, own));
  }
  return std::move(space.bytes);
}

}  // namespace weft::pjrt
