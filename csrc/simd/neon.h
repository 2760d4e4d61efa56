// Four lanes with NEON: the armv8-a target.
#pragma once

#include <arm_neon.h>

#include "vector.h"

namespace opbuild {

struct Simd : Vector<float32x4_t, uint32x4_t> {
  static OPBUILD_INLINE U lane_numbers() { return U{0, 1, 2, 3}; }
  static OPBUILD_INLINE TwoWords largest_of_each(U x, U y) { return {vmaxvq_u32(x), vmaxvq_u32(y)}; }
  static OPBUILD_INLINE F sqrt(F x) { return vsqrtq_f32(x); }

  static OPBUILD_INLINE U load_upper(const void* from) {
    return vshll_n_u16(vld1_u16((const uint16_t*)from), 16);
  }
  static OPBUILD_INLINE void store_upper(void* to, U x) { vst1_u16((uint16_t*)to, vshrn_n_u32(x, 16)); }
  static OPBUILD_INLINE F load_half(const void* from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t*)from)));
  }
  static OPBUILD_INLINE void store_half(void* to, F x) {
    vst1_u16((uint16_t*)to, vreinterpret_u16_f16(vcvt_f16_f32(x)));
  }
  static OPBUILD_INLINE void store_half_toward_zero(void* to, F x) {
    const float16x4_t nearest = vcvt_f16_f32(x);
    const uint16x4_t minus_one_if_beyond = vmovn_u32(vcagtq_f32(vcvt_f32_f16(nearest), x));
    vst1_u16((uint16_t*)to, vadd_u16(vreinterpret_u16_f16(nearest), minus_one_if_beyond));
  }
};

}  // namespace opbuild
