// One lane: the tails of every CPU target, and each element on a GPU.
#pragma once

#include "operators.h"

namespace opbuild {

struct Scalar : Operators<float, uint32_t> {
  static OPBUILD_INLINE U lane_numbers() { return 0; }
  static OPBUILD_INLINE TwoWords largest_of_each(U x, U y) { return {x, y}; }
  static OPBUILD_INLINE U shift_right_signed(U x, int count) { return U(int32_t(x) >> count); }
  static OPBUILD_INLINE F from_signed(U x) { return F(int32_t(x)); }
  static OPBUILD_INLINE U to_signed(F x) { return U(int32_t(x)); }

  // bf16 is the upper half of an fp32 word.
  static OPBUILD_INLINE U load_upper(const void* from) { return U(load16(from)) << 16; }
  static OPBUILD_INLINE void store_upper(void* to, U x) { store16(to, uint16_t(x >> 16)); }
  static OPBUILD_INLINE F load_half(const void* from) { return widen(load16(from)); }
  static OPBUILD_INLINE void store_half(void* to, F x) { store16(to, narrow(x)); }
  static OPBUILD_INLINE void store_half_toward_zero(void* to, F x) { store16(to, narrow_toward_zero(x)); }
  static OPBUILD_INLINE F moved_outward(F x, U count, F unit) {
    return x + mul(from_signed(count), from_bits(bits(unit) | (bits(x) & 0x80000000u)));
  }

#ifdef __CUDA_ARCH__
  // These stay correctly rounded and unfused, whatever the compiler's flags.
  static OPBUILD_INLINE F mul(F a, F b) { return __fmul_rn(a, b); }
  static OPBUILD_INLINE F div(F a, F b) { return __fdiv_rn(a, b); }
  static OPBUILD_INLINE F sqrt(F x) { return __fsqrt_rn(x); }
  // As a modifier of the next instruction's operand this costs nothing, unlike a mask.
  static OPBUILD_INLINE F abs(F x) { return fabsf(x); }
  static OPBUILD_INLINE F finite(F x) { return abs(x) <= kLargestFloat ? x : 0; }

  static OPBUILD_INLINE F widen(uint16_t half) {
    F x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
    return x;
  }
  static OPBUILD_INLINE uint16_t narrow(F x) {
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
  }
  static OPBUILD_INLINE uint16_t narrow_toward_zero(F x) {
    uint16_t half;
    asm("cvt.rz.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
  }
#else
  static OPBUILD_INLINE F sqrt(F x) { return __builtin_sqrtf(x); }

  static constexpr U kRebias = (127 - 15) << 23;

  static F widen(uint16_t half) {
    const U sign = U(half & 0x8000) << 16, size = half & 0x7fff;
    if (size < 0x0400) return from_bits(sign | bits(F(size) * 0x1p-24f));
    return from_bits(sign | ((size << 13) + (size < 0x7c00 ? kRebias : 2 * kRebias)));
  }
  static uint16_t narrow(F x) {
    const U sign = bits(x) >> 16 & 0x8000, size = bits(abs(x));
    if (size >= bits(65520.0f)) return uint16_t(sign | (x == x ? 0x7c00 : 0x7e00));
    // The last place of 0.5 is worth the smallest fp16 subnormal, so the addition does the rounding.
    if (size < bits(0x1p-14f)) return uint16_t(sign | (bits(abs(x) + 0.5f) - bits(0.5f)));
    return uint16_t(sign | (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13);
  }
  static uint16_t narrow_toward_zero(F x) {
    const uint16_t nearest = narrow(x);
    return uint16_t(nearest - (abs(widen(nearest)) > abs(x)));
  }
#endif

  static OPBUILD_INLINE uint16_t load16(const void* from) {
    uint16_t x;
    OPBUILD_MEMCPY(&x, from, sizeof x);
    return x;
  }
  static OPBUILD_INLINE void store16(void* to, uint16_t x) { OPBUILD_MEMCPY(to, &x, sizeof x); }
};

}  // namespace opbuild
