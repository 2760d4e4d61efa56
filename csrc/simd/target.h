// Picks the vector type that the SIMD macro names, and stops a build whose other flags disagree with it.
#pragma once

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || \
    __FINITE_MATH_ONLY__
#error "opbuild: the compiler is in fast-math mode, which changes results"
#endif

#if defined(__AVX512__) + defined(__AVX256__) + defined(__SVE__) + defined(__NEON__) + \
        defined(__SCALAR__) !=                                                         \
    1
#error "opbuild: exactly one SIMD macro must be defined"

#elif defined(__AVX512__)
#if !defined(__AVX512F__) || !defined(__AVX512BW__) || !defined(__AVX512DQ__) || !defined(__AVX512VL__)
#error "opbuild: __AVX512__ is defined, but the compiler does not target x86-64-v4"
#endif
#include "avx512.h"

#elif defined(__AVX256__)
#if !defined(__AVX2__) || !defined(__F16C__) || defined(__AVX512F__)
#error "opbuild: __AVX256__ is defined, but the compiler does not target x86-64-v3"
#endif
#include "avx2.h"

#elif defined(__SVE__)
#if !defined(__ARM_FEATURE_SVE)
#error "opbuild: __SVE__ is defined, but the compiler does not target armv8-a+sve"
#endif
#include "sve.h"

#elif defined(__NEON__)
#if !defined(__aarch64__) || !defined(__ARM_NEON) || defined(__ARM_FEATURE_SVE)
#error "opbuild: __NEON__ is defined, but the compiler does not target armv8-a"
#endif
#include "neon.h"

#else
#if defined(__SSE3__) || defined(__ARM_FEATURE_SVE)
#error "opbuild: __SCALAR__ is defined, but the compiler targets more than the baseline"
#endif
#include "portable.h"
#endif
