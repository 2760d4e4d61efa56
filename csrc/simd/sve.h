// As many lanes as the hardware has, with SVE: the armv8-a+sve target. Its types have no operators.
#pragma once

#include <arm_sve.h>

#include "operators.h"

namespace opbuild {

struct Simd {
  using F = svfloat32_t;
  using U = svuint32_t;
  static constexpr int kMaxLanes = 64;
  static OPBUILD_INLINE int lanes() { return int(svcntw()); }
  static OPBUILD_INLINE svbool_t all() { return svptrue_b32(); }
  static OPBUILD_INLINE U lane_numbers() { return svindex_u32(0, 1); }

  static OPBUILD_INLINE U bits(F x) { return svreinterpret_u32(x); }
  static OPBUILD_INLINE F from_bits(U x) { return svreinterpret_f32(x); }
  static OPBUILD_INLINE U word(uint32_t x) { return svdup_u32(x); }
  static OPBUILD_INLINE U changing_word(uint32_t x) { return word(x); }
  static OPBUILD_INLINE F splat(float x) { return svdup_f32(x); }

  static OPBUILD_INLINE F load(const void* from) { return svld1(all(), (const float*)from); }
  static OPBUILD_INLINE void store(void* to, F x) { svst1(all(), (float*)to, x); }
  static OPBUILD_INLINE U load16(const void* from) { return svld1uh_u32(all(), (const uint16_t*)from); }
  static OPBUILD_INLINE void store16(void* to, U x) { svst1h(all(), (uint16_t*)to, x); }
  static OPBUILD_INLINE U load_upper(const void* from) { return svlsl_x(all(), load16(from), 16); }
  static OPBUILD_INLINE void store_upper(void* to, U x) { store16(to, shift_right(x, 16)); }
  static OPBUILD_INLINE F load_half(const void* from) {
    return svcvt_f32_x(all(), svreinterpret_f16(load16(from)));
  }
  static OPBUILD_INLINE void store_half(void* to, F x) {
    store16(to, svreinterpret_u32(svcvt_f16_x(all(), x)));
  }
  static OPBUILD_INLINE void store_half_toward_zero(void* to, F x) {
    const svfloat16_t nearest = svcvt_f16_x(all(), x);
    const svbool_t is_beyond = svacgt(all(), svcvt_f32_x(all(), nearest), x);
    store16(to, svsub_m(is_beyond, svreinterpret_u32(nearest), 1u));
  }

  static OPBUILD_INLINE F add(F a, F b) { return svadd_x(all(), a, b); }
  static OPBUILD_INLINE F sub(F a, F b) { return svsub_x(all(), a, b); }
  static OPBUILD_INLINE F div(F a, F b) { return svdiv_x(all(), a, b); }
  static OPBUILD_INLINE F mul(F a, F b) {
    F product = svmul_x(all(), a, b);
    OPBUILD_KEEP_ROUNDED(product);
    return product;
  }
  static OPBUILD_INLINE F sqrt(F x) { return svsqrt_x(all(), x); }
  static OPBUILD_INLINE F abs(F x) { return svabs_x(all(), x); }
  static OPBUILD_INLINE F finite(F x) { return svsel(svacle(all(), x, splat(kLargestFloat)), x, splat(0)); }
  static OPBUILD_INLINE F larger(F a, F b) { return svmax_x(all(), a, b); }
  static OPBUILD_INLINE F larger_size(F size, F x) { return larger(size, abs(x)); }
  static OPBUILD_INLINE F moved_outward(F x, U count, F unit) {
    return add(x,
               mul(from_signed(count), from_bits(word_xor(bits(unit), word_and(bits(x), word(1u << 31))))));
  }
  static OPBUILD_INLINE F zero_if_less(F x, F measure, F limit) {
    return svsel(svcmplt(all(), measure, limit), splat(0), x);
  }
  static OPBUILD_INLINE U unless_nan(F x, U usual, U for_nan) {
    return svsel(svcmpuo(all(), x, x), for_nan, usual);
  }
  static OPBUILD_INLINE F if_equal(F a, F b, F yes, F no) { return svsel(svcmpeq(all(), a, b), yes, no); }

  static OPBUILD_INLINE U round_upper(U x) {
    return word_add(word_add(x, word(0x7fff)), word_and(shift_right(x, 16), word(1)));
  }
  static OPBUILD_INLINE U word_add(U a, U b) { return svadd_x(all(), a, b); }
  static OPBUILD_INLINE U word_mul(U a, U b) { return svmul_x(all(), a, b); }
  static OPBUILD_INLINE U word_and(U a, U b) { return svand_x(all(), a, b); }
  static OPBUILD_INLINE U word_xor(U a, U b) { return sveor_x(all(), a, b); }
  static OPBUILD_INLINE U word_max(U a, U b) { return svmax_x(all(), a, b); }
  static OPBUILD_INLINE TwoWords largest_of_each(U x, U y) { return {svmaxv(all(), x), svmaxv(all(), y)}; }
  static OPBUILD_INLINE F from_signed(U x) { return svcvt_f32_x(all(), svreinterpret_s32(x)); }
  static OPBUILD_INLINE U to_signed(F x) { return svreinterpret_u32(svcvt_s32_x(all(), x)); }
  static OPBUILD_INLINE U shift_right_signed(U x, int count) {
    return svreinterpret_u32(svasr_x(all(), svreinterpret_s32(x), uint32_t(count)));
  }
  static OPBUILD_INLINE U shift_left(U x, int count) { return svlsl_x(all(), x, uint32_t(count)); }
  static OPBUILD_INLINE U shift_right(U x, int count) { return svlsr_x(all(), x, uint32_t(count)); }
  static OPBUILD_INLINE U swap_halves_if(U flag, U x) { return svrevh_m(x, svcmpne(all(), flag, 0), x); }
};

}  // namespace opbuild
