// The vector type of one GPU thread: neighbouring elements in registers, moved 16 bytes at a time.
#pragma once

#include <cuda_runtime.h>

#include "../simd/scalar.h"

#ifdef __CUDA_ARCH__
#define OPBUILD_UNROLL _Pragma("unroll")
#define OPBUILD_ROLLED _Pragma("unroll 1")
#else
#define OPBUILD_UNROLL
#define OPBUILD_ROLLED
#endif

#define OPBUILD_EACH_LANE(Type, expression)                                  \
  Type out;                                                                  \
  OPBUILD_UNROLL for (int k = 0; k < kMaxLanes; ++k) out.at[k] = expression; \
  return out

namespace opbuild {

// Four lanes serve fp32 alone. 16-bit arrays need eight to fill an access.
template <int kLanes>
struct Pack {
  static constexpr int kMaxLanes = kLanes;
  using S = Scalar;
  struct F {
    float at[kLanes];
  };
  struct U {
    uint32_t at[kLanes];
  };

  static OPBUILD_INLINE U read(const void* from, int accesses) {
    U x{};
    OPBUILD_UNROLL for (int k = 0; k < accesses; ++k) {
      const uint4 four = static_cast<const uint4*>(from)[k];
      x.at[4 * k] = four.x, x.at[4 * k + 1] = four.y, x.at[4 * k + 2] = four.z, x.at[4 * k + 3] = four.w;
    }
    return x;
  }
  static OPBUILD_INLINE void write(void* to, U x, int accesses) {
    OPBUILD_UNROLL for (int k = 0; k < accesses; ++k) {
      static_cast<uint4*>(to)[k] = uint4{x.at[4 * k], x.at[4 * k + 1], x.at[4 * k + 2], x.at[4 * k + 3]};
    }
  }

  static OPBUILD_INLINE F load(const void* from) { return from_bits(read(from, kLanes / 4)); }
  static OPBUILD_INLINE void store(void* to, F x) { write(to, bits(x), kLanes / 4); }
  static OPBUILD_INLINE U load_upper(const void* from) {
    const U pairs = read(from, kLanes / 8);
    OPBUILD_EACH_LANE(U, k % 2 ? pairs.at[k / 2] & 0xffff0000u : pairs.at[k / 2] << 16);
  }
  static OPBUILD_INLINE void store_upper(void* to, U x) {
    U pairs{};
    OPBUILD_UNROLL for (int k = 0; k < kLanes / 2; ++k) {
      pairs.at[k] = x.at[2 * k] >> 16 | (x.at[2 * k + 1] & 0xffff0000u);
    }
    write(to, pairs, kLanes / 8);
  }
  static OPBUILD_INLINE F load_half(const void* from) {
    const U x = load_upper(from);
    OPBUILD_EACH_LANE(F, S::widen(uint16_t(x.at[k] >> 16)));
  }
  static OPBUILD_INLINE U halves(F x) { OPBUILD_EACH_LANE(U, uint32_t(S::narrow(x.at[k])) << 16); }
  static OPBUILD_INLINE void store_half(void* to, F x) { store_upper(to, halves(x)); }

  static OPBUILD_INLINE U lane_numbers() { OPBUILD_EACH_LANE(U, uint32_t(k)); }
  static OPBUILD_INLINE U bits(F x) { OPBUILD_EACH_LANE(U, S::bits(x.at[k])); }
  static OPBUILD_INLINE F from_bits(U x) { OPBUILD_EACH_LANE(F, S::from_bits(x.at[k])); }
  static OPBUILD_INLINE U word(uint32_t x) { OPBUILD_EACH_LANE(U, x); }
  static OPBUILD_INLINE F splat(float x) { OPBUILD_EACH_LANE(F, x); }

  static OPBUILD_INLINE F add(F a, F b) { OPBUILD_EACH_LANE(F, S::add(a.at[k], b.at[k])); }
  static OPBUILD_INLINE F sub(F a, F b) { OPBUILD_EACH_LANE(F, S::sub(a.at[k], b.at[k])); }
  static OPBUILD_INLINE F mul(F a, F b) { OPBUILD_EACH_LANE(F, S::mul(a.at[k], b.at[k])); }
  static OPBUILD_INLINE F div(F a, F b) { OPBUILD_EACH_LANE(F, S::div(a.at[k], b.at[k])); }
  static OPBUILD_INLINE F sqrt(F x) { OPBUILD_EACH_LANE(F, S::sqrt(x.at[k])); }
  static OPBUILD_INLINE F abs(F x) { OPBUILD_EACH_LANE(F, S::abs(x.at[k])); }
  static OPBUILD_INLINE F zero_if_less(F x, F measure, F limit) {
    OPBUILD_EACH_LANE(F, S::zero_if_less(x.at[k], measure.at[k], limit.at[k]));
  }
  static OPBUILD_INLINE U unless_nan(F x, U usual, U for_nan) {
    OPBUILD_EACH_LANE(U, S::unless_nan(x.at[k], usual.at[k], for_nan.at[k]));
  }
  static OPBUILD_INLINE F if_equal(F a, F b, F yes, F no) {
    OPBUILD_EACH_LANE(F, S::if_equal(a.at[k], b.at[k], yes.at[k], no.at[k]));
  }

  static OPBUILD_INLINE U round_upper(U x) { OPBUILD_EACH_LANE(U, S::round_upper(x.at[k])); }
  static OPBUILD_INLINE U word_add(U a, U b) { OPBUILD_EACH_LANE(U, a.at[k] + b.at[k]); }
  static OPBUILD_INLINE U word_mul(U a, U b) { OPBUILD_EACH_LANE(U, a.at[k] * b.at[k]); }
  static OPBUILD_INLINE U word_and(U a, U b) { OPBUILD_EACH_LANE(U, a.at[k] & b.at[k]); }
  static OPBUILD_INLINE U word_xor(U a, U b) { OPBUILD_EACH_LANE(U, a.at[k] ^ b.at[k]); }
  static OPBUILD_INLINE U shift_right(U x, int count) { OPBUILD_EACH_LANE(U, x.at[k] >> count); }
};

}  // namespace opbuild
