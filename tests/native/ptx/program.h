// What a kernel that tests/ptx.py has translated is written in.
#pragma once

#include <stdint.h>

using u8 = uint8_t;
using s8 = int8_t;
using u16 = uint16_t;
using s16 = int16_t;
using u32 = uint32_t;
using s32 = int32_t;
using u64 = uint64_t;
using s64 = int64_t;

#ifdef __aarch64__
using f16 = __fp16;
#else
using f16 = _Float16;
#endif

union Register {
  u64 as_u64;
  s64 as_s64;
  u32 as_u32;
  s32 as_s32;
  u16 as_u16;
  s16 as_s16;
  u8 as_u8;
  s8 as_s8;
  f16 as_f16;
  float as_f32;
  double as_f64;
};

// A GPU's arithmetic gives one NaN, with every bit of the payload set.
#define CANONICAL_f16(r) \
  if ((r.as_u16 & 0x7fff) > 0x7c00) r.as_u16 = 0x7fff
#define CANONICAL_f32(r) \
  if (r.as_f32 != r.as_f32) r.as_u32 = 0x7fffffff
#define CANONICAL_f64(r)

enum Access { kArgument, kRead, kWrite };
enum ShuffleMode { kUp, kButterfly };

// One thread.
struct Lane {
  const void* argument;
  u32 thread, block, blocks;
  u64 (*check)(u64 address, int bytes, Access);  // gives the address back, or throws
  int stopped_at;                                // the number of a shuffle, or 0
  struct {
    ShuffleMode mode;
    u32 value, distance, limits, members;
  } offer;
  u32 received;
  bool is_in_range;
};

struct Kernel {
  const char* name;  // null ends the list
  int (*resume)(Lane&,
                Register*);  // runs to the next shuffle and gives its number, or to the end and gives 0
  int registers;
  unsigned long argument_size;
};

inline s32 truncated(float x) {
  return x != x ? 0 : x >= 0x1p31f ? INT32_MAX : x <= -0x1p31f ? INT32_MIN : s32(x);
}

inline s64 truncated_wide(float x) {
  return x >= 0x1p63f ? INT64_MAX : x > -0x1p63f ? s64(x) : INT64_MIN;  // also for a NaN
}

inline float square_root(float x) { return __builtin_sqrtf(x); }
inline double square_root(double x) { return __builtin_sqrt(x); }

inline f16 half_toward_zero(float x) {
  Register half{};
  half.as_f16 = f16(x);
  half.as_u16 -= __builtin_fabsf(half.as_f16) > __builtin_fabsf(x);
  return half.as_f16;
}

inline u64 low_bits(u32 count) { return count % 256 < 64 ? (u64(1) << count % 256) - 1 : ~u64(0); }

inline u64 extracted(u64 from, u32 start, u32 count) {
  return start % 256 < 64 ? from >> start % 256 & low_bits(count) : 0;
}

inline u64 inserted(u64 field, u64 into, u32 start, u32 count) {
  if (start % 256 >= 64) return into;
  return (into & ~(low_bits(count) << start % 256)) | (field & low_bits(count)) << start % 256;
}

// Each four bits of `choice` pick one of the eight bytes, or with their top bit its sign.
inline u32 permuted(u32 low, u32 high, u32 choice) {
  u32 result = 0;
  for (int n = 0; n < 4; ++n, choice >>= 4) {
    const s8 byte = s8((u64(high) << 32 | low) >> 8 * (choice & 7));
    result |= u32(u8(choice & 8 ? byte >> 7 : byte)) << 8 * n;
  }
  return result;
}
