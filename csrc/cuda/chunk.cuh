// Moves a pack between memory and registers in wide accesses, wherever its array starts.
//
// An access must be aligned to its own size. A view into a flat buffer need not be, and then each pack
// straddles two aligned chunks of memory. Such a pack is read as both chunks and cut out of them. It is
// written by handing its end to the next thread of the warp, so that every thread again has a whole chunk.
#pragma once

#include "batch.h"

#ifdef __CUDA_ARCH__
#define OPBUILD_UNROLL _Pragma("unroll")
#define OPBUILD_ROLLED _Pragma("unroll 1")
#else
#define OPBUILD_UNROLL
#define OPBUILD_ROLLED
#endif

#define OPBUILD_DEVICE __device__ __forceinline__

// Lets a kernel index its argument where it is, without a private copy in each thread. From CUDA 11.7.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700 && \
    __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1107
#define OPBUILD_IN_PLACE __grid_constant__
#else
#define OPBUILD_IN_PLACE
#endif

namespace opbuild {

constexpr unsigned kWholeWarp = 0xffffffffu;

// The 2, 4, 8 or 16 bytes of one access, in registers.
struct Chunk {
  uint32_t words[4];
};

// Where one pack lies in one array.
struct Span {
  char* start;
  int bytes;

  // How far past the start of an aligned chunk it begins.
  OPBUILD_DEVICE int shift() const { return int(uintptr_t(start)) & (bytes - 1); }
  OPBUILD_DEVICE char* first_chunk() const { return start - shift(); }
};

OPBUILD_DEVICE Chunk read(const char* at, int bytes) {
  if (bytes == 16) {
    const uint4 four = *reinterpret_cast<const uint4*>(at);
    return {{four.x, four.y, four.z, four.w}};
  }
  if (bytes == 8) {
    const uint2 two = *reinterpret_cast<const uint2*>(at);
    return {{two.x, two.y}};
  }
  if (bytes == 4) return {{*reinterpret_cast<const uint32_t*>(at)}};
  return {{*reinterpret_cast<const uint16_t*>(at)}};
}

OPBUILD_DEVICE void write(char* at, int bytes, Chunk chunk) {
  const uint32_t* w = chunk.words;
  if (bytes == 16) {
    *reinterpret_cast<uint4*>(at) = uint4{w[0], w[1], w[2], w[3]};
  } else if (bytes == 8) {
    *reinterpret_cast<uint2*>(at) = uint2{w[0], w[1]};
  } else if (bytes == 4) {
    *reinterpret_cast<uint32_t*>(at) = w[0];
  } else {
    *reinterpret_cast<uint16_t*>(at) = uint16_t(w[0]);
  }
}

// Lays two chunks of 8 or 16 bytes end to end, and gives the one that starts `shift` bytes in. Registers
// cannot be indexed at run time, so this shifts by 8, 4 and 2 bytes in turn.
OPBUILD_DEVICE Chunk cut_out(Chunk low, Chunk high, int bytes, int shift) {
  uint32_t w[8];
  OPBUILD_UNROLL for (int k = 0; k < 4; ++k) w[k] = low.words[k], w[k + 4] = high.words[k];
  if (bytes == 8) {
    w[2] = high.words[0], w[3] = high.words[1];
  } else {
    OPBUILD_UNROLL for (int k = 0; k < 6; ++k) w[k] = shift & 8 ? w[k + 2] : w[k];
  }
  OPBUILD_UNROLL for (int k = 0; k < 5; ++k) w[k] = shift & 4 ? w[k + 1] : w[k];
  Chunk out;
  OPBUILD_UNROLL for (int k = 0; k < 4; ++k) out.words[k] = __funnelshift_r(w[k], w[k + 1], 8 * (shift & 2));
  return out;
}

// The pack of a shifted span, given its first chunk. The next thread has just brought the second into cache.
OPBUILD_DEVICE Chunk finish_shifted_read(Span span, Chunk first) {
  return cut_out(first, read(span.first_chunk() + span.bytes, span.bytes), span.bytes, span.shift());
}

// Every thread of the warp must call this, with neighbouring packs.
OPBUILD_DEVICE void write_shifted(Span span, Chunk pack) {
  const int lane = threadIdx.x % kWarp;
  const int bytes_in_first_chunk = span.bytes - span.shift();
  Chunk previous;
  OPBUILD_UNROLL for (int k = 0; k < 4; ++k) previous.words[k] = __shfl_up_sync(kWholeWarp, pack.words[k], 1);
  if (lane > 0)
    write(span.first_chunk(), span.bytes, cut_out(previous, pack, span.bytes, bytes_in_first_chunk));
  // The chunks at the two ends of the warp are shared with other warps, so each writes only its own part.
  OPBUILD_UNROLL for (int byte = 0; byte < kWidestAccess; byte += 2) {
    const int writer = byte < bytes_in_first_chunk ? 0 : kWarp - 1;
    if (byte < span.bytes && lane == writer)
      write(span.start + byte, 2, {{pack.words[byte / 4] >> 8 * (byte % 4)}});
  }
}

}  // namespace opbuild
