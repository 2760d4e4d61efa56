// The lane-wise operations of every vector type that has C++ operators: all but SVE's.
#pragma once

#include "../common/basics.h"

// Hides a product from the optimizer, so that no flag can fuse it into a multiply-add and change the bits.
#if defined(__CUDA_ARCH__)
#define OPBUILD_KEEP_ROUNDED(x)
#elif defined(__x86_64__)
#define OPBUILD_KEEP_ROUNDED(x) __asm__("" : "+v"(x))
#elif defined(__aarch64__)
#define OPBUILD_KEEP_ROUNDED(x) __asm__("" : "+w"(x))
#else
#define OPBUILD_KEEP_ROUNDED(x) __asm__("" : "+m"(x))
#endif

namespace opbuild {

constexpr float kLargestFloat = 0x1.fffffep127f;

struct TwoWords {
  uint32_t first, second;
};

template <class Floats, class Words>
struct Operators {
  using F = Floats;
  using U = Words;
  static constexpr int kMaxLanes = sizeof(F) / sizeof(float);
  static OPBUILD_INLINE int lanes() { return kMaxLanes; }

  template <class To, class From>
  static OPBUILD_INLINE To cast(From from) {
    static_assert(sizeof(To) == sizeof(From), "a cast keeps the bits");
    To to;
    OPBUILD_MEMCPY(&to, &from, sizeof to);
    return to;
  }
  static OPBUILD_INLINE U bits(F x) { return cast<U>(x); }
  static OPBUILD_INLINE F from_bits(U x) { return cast<F>(x); }
  static OPBUILD_INLINE U word(uint32_t x) { return U{} + x; }
  static OPBUILD_INLINE U changing_word(uint32_t x) {
    return word(x);
  }  // for an `x` that is new in each turn
  static OPBUILD_INLINE F splat(float x) { return from_bits(word(cast<uint32_t>(x))); }

  static OPBUILD_INLINE F load(const void* from) {
    F x;
    OPBUILD_MEMCPY(&x, from, sizeof x);
    return x;
  }
  static OPBUILD_INLINE void store(void* to, F x) { OPBUILD_MEMCPY(to, &x, sizeof x); }

  static OPBUILD_INLINE F add(F a, F b) { return a + b; }
  static OPBUILD_INLINE F sub(F a, F b) { return a - b; }
  static OPBUILD_INLINE F div(F a, F b) { return a / b; }
  static OPBUILD_INLINE F mul(F a, F b) {
    F product = a * b;
    OPBUILD_KEEP_ROUNDED(product);
    return product;
  }
  static OPBUILD_INLINE F abs(F x) { return from_bits(bits(x) & 0x7fffffffu); }
  // Either may lose a NaN. `size` must not be negative.
  static OPBUILD_INLINE F larger(F a, F b) { return a > b ? a : b; }
  static OPBUILD_INLINE F larger_size(F size, F x) { return larger(size, abs(x)); }
  static OPBUILD_INLINE bool may_have_nan(F, F) { return true; }  // unless a target has a quick test
  // `x` where it is finite, and else zero.
  static OPBUILD_INLINE F finite(F x) { return abs(x) <= splat(kLargestFloat) ? x : F{}; }
  // Keeps a NaN.
  static OPBUILD_INLINE F zero_if_less(F x, F measure, F limit) { return measure < limit ? F{} : x; }
  static OPBUILD_INLINE U unless_nan(F x, U usual, U for_nan) { return x == x ? usual : for_nan; }
  static OPBUILD_INLINE F if_equal(F a, F b, F yes, F no) { return a == b ? yes : no; }

  // Rounds the upper half to nearest, ties to even.
  static OPBUILD_INLINE U round_upper(U x) { return x + 0x7fff + (x >> 16 & 1); }
  // The upper halves of two words in one, as they are or rounded so.
  static OPBUILD_INLINE U upper_halves(U low, U high) { return low >> 16 | (high & 0xffff0000u); }
  static OPBUILD_INLINE U nearest_halves(U low, U high) {
    return upper_halves(round_upper(low), round_upper(high));
  }
  static OPBUILD_INLINE U word_add(U a, U b) { return a + b; }
  static OPBUILD_INLINE U word_mul(U a, U b) { return a * b; }
  static OPBUILD_INLINE U word_and(U a, U b) { return a & b; }
  static OPBUILD_INLINE U word_xor(U a, U b) { return a ^ b; }
  static OPBUILD_INLINE U word_max(U a, U b) { return a > b ? a : b; }
  static OPBUILD_INLINE U shift_left(U x, int count) { return x << count; }
  static OPBUILD_INLINE U shift_right(U x, int count) { return x >> count; }
  static OPBUILD_INLINE U swap_halves_if(U flag, U x) { return flag != 0 ? x << 16 | x >> 16 : x; }
};

}  // namespace opbuild
