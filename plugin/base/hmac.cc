// The names of SHA-256's parts are those of FIPS 180-4.
#include "base/hmac.h"

#include <bit>
#include <vector>

namespace weft {
namespace {

constexpr size_t kBlock = 64;

// The first 32 bits after the point of a root of each of the first primes.
template <size_t kCount>
constexpr std::array<uint32_t, kCount> RootsOfPrimes(int degree) {
  __extension__ using Wide = unsigned __int128;
  std::array<uint32_t, kCount> fractions{};
  for (unsigned number = 2, found = 0; found < kCount; ++number) {
    unsigned divisor = 2;
    while (number % divisor != 0) ++divisor;
    if (divisor < number) continue;
    Wide root = 0;
    for (Wide bit = Wide{1} << 36; bit > 0; bit >>= 1) {
      const Wide guess = root | bit;
      if (guess * guess * (degree == 3 ? guess : 1) <= Wide{number} << 32 * degree) root = guess;
    }
    fractions[found++] = static_cast<uint32_t>(root);
  }
  return fractions;
}

using Hash = std::array<uint32_t, 8>;

void Compress(Hash& hash, Bytes block) {
  static constexpr auto kK = RootsOfPrimes<64>(3);
  using std::rotr;
  std::array<uint32_t, 64> w{};
  for (size_t i = 0; i < kBlock; ++i) w[i / 4] = w[i / 4] << 8 | uint32_t(block[i]);
  for (size_t t = 16; t < w.size(); ++t) {
    const uint32_t x = w[t - 15], y = w[t - 2];
    w[t] = w[t - 16] + w[t - 7] + (rotr(x, 7) ^ rotr(x, 18) ^ x >> 3) +
           (rotr(y, 17) ^ rotr(y, 19) ^ y >> 10);
  }
  Hash state = hash;
  for (size_t t = 0; t < w.size(); ++t) {
    const auto [a, b, c, d, e, f, g, h] = state;
    const uint32_t t1 =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kK[t] + w[t];
    const uint32_t t2 = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    state = {t1 + t2, a, b, c, d + t1, e, f, g};
  }
  for (size_t i = 0; i < hash.size(); ++i) hash[i] += state[i];
}

// The hash of a block that holds the key, masked by `pad`, and then of `parts`.
Digest KeyedSha256(const Digest& key, std::byte pad, std::initializer_list<Bytes> parts) {
  std::vector<std::byte> message(kBlock, pad);
  for (size_t i = 0; i < key.size(); ++i) message[i] ^= key[i];
  for (const Bytes part : parts) message.insert(message.end(), part.begin(), part.end());
  const uint64_t bits = 8 * message.size();
  message.push_back(std::byte{0x80});
  while (message.size() % kBlock != kBlock - sizeof(bits)) message.emplace_back();
  for (int shift = 56; shift >= 0; shift -= 8) message.push_back(std::byte(bits >> shift));

  static constexpr Hash kInitial = RootsOfPrimes<8>(2);
  Hash hash = kInitial;
  for (size_t at = 0; at < message.size(); at += kBlock) Compress(hash, Bytes(message).subspan(at));
  Digest digest;
  for (size_t i = 0; i < digest.size(); ++i) digest[i] = std::byte(hash[i / 4] >> (24 - i % 4 * 8));
  return digest;
}

}  // namespace

Digest Hmac(const Digest& key, std::initializer_list<Bytes> parts) {
  const Digest inner = KeyedSha256(key, std::byte{0x36}, parts);
  return KeyedSha256(key, std::byte{0x5c}, {inner});
}

bool SameDigest(const Digest& a, const Digest& b) {
  volatile unsigned difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference = difference | unsigned(a[i] ^ b[i]);
  return difference == 0;
}

}  // namespace weft
