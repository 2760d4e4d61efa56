// Integer types and function attributes. NVRTC has no system headers, so this includes none.
#pragma once

// As <stdint.h> has them on 64-bit Linux. Where both are seen, the compiler holds the two to each other.
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long int64_t;
typedef unsigned long uint64_t;
typedef long intptr_t;
typedef unsigned long uintptr_t;
static_assert(sizeof(long) == 8 && sizeof(void*) == 8, "opbuild needs a 64-bit system");

#define OPBUILD_EXPORT extern "C" __attribute__((visibility("default")))

#if defined(__CUDACC_RTC__)
#define OPBUILD_INLINE __device__ __forceinline__
#elif defined(__CUDACC__)
#define OPBUILD_INLINE __host__ __device__ __forceinline__
#else
#define OPBUILD_INLINE inline __attribute__((always_inline))
#endif

// NVRTC knows memcpy with no header, and the other compilers know it only by its built-in name.
#ifdef __CUDACC_RTC__
#define OPBUILD_MEMCPY memcpy
#else
#define OPBUILD_MEMCPY __builtin_memcpy
#endif
