#include <iomanip>

#include "base/crc32c.h"
#include "base/hmac.h"
#include "tests/reference.h"

namespace weft::test {
namespace {

Bytes TextBytes(std::string_view text) { return std::as_bytes(std::span(text)); }

std::string Hex(Bytes bytes) {
  std::string text;
  for (const std::byte byte : bytes)
    text += Cat(std::hex, std::setfill('0'), std::setw(2), int(byte));
  return text;
}

TEST_CASE("CRC32C has the values of RFC 3720") {
  CHECK_EQ(Crc32c(Buffer(32)), 0x8a9136aa);
  CHECK_EQ(Crc32c(Buffer(32, std::byte{0xff})), 0x62a8ab43);
  CHECK_EQ(Crc32c(TextBytes("56789"), Crc32c(TextBytes("1234"))), 0xe3069283);
}

TEST_CASE("every CRC kernel agrees with the table, at any size and place") {
  const std::vector<CrcKernel> kernels = CrcKernels();
  std::vector<size_t> sizes{65'471, 65'472, 65'519, 65'520, 65'536, 200'003};
  for (size_t size = 0; size < 20'000; size += 1 + size / 50) sizes.push_back(size);
  for (const size_t size : sizes) {
    const Bytes bytes = Noise(0, size + size % 61).last(size);
    const uint32_t expected = kernels.front()(size, bytes);
    for (const CrcKernel kernel : kernels) REQUIRE_EQ(kernel(size, bytes), expected);
  }
}

TEST_CASE("HMAC has the value of RFC 4231, and those of Python's hmac at every length") {
  Digest key{};
  std::ranges::copy(TextBytes("Jefe"), key.begin());
  CHECK_EQ(Hex(Hmac(key, {TextBytes("what do ya want "), TextBytes("for nothing?")})),
           "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
  // for n in range(200): key = hmac.digest(key, bytes([n]) * n, "sha256")
  for (int size = 0; size < 200; ++size) key = Hmac(key, {Buffer(size, std::byte(size))});
  CHECK_EQ(Hex(key), "d9b8dbab575fc96039b37fa75cec0e189b740ee45a542c373e7085d80460d197");
}

}  // namespace
}  // namespace weft::test
