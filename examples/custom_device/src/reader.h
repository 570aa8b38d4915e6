// A cursor over bytes, for the two encodings that reach the compiler.

#ifndef TOY_READER_H_
#define TOY_READER_H_

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// A read past the end gives zero and sets `overrun`, so callers check once, when they finish.
typedef struct {
  const char* data;
  size_t size;
  bool overrun;
} Reader;

static inline Reader take(Reader* reader, uint64_t size) {
  if (size > reader->size) {
    size = reader->size;
    reader->overrun = true;
  }
  Reader taken = {reader->data, size, reader->overrun};
  reader->data += size;
  reader->size -= size;
  return taken;
}

static inline uint8_t take_byte(Reader* reader) {
  Reader byte = take(reader, 1);
  return byte.size ? (uint8_t)*byte.data : 0;
}

static inline bool starts_with(Reader text, const char* prefix) {
  return text.size >= strlen(prefix) && memcmp(text.data, prefix, strlen(prefix)) == 0;
}

static inline bool equals(Reader text, const char* other) {
  return text.size == strlen(other) && starts_with(text, other);
}

#endif  // TOY_READER_H_
