// Packs a call's rows into batches, each small enough to travel as the arguments of one launch.
//
// Arguments are copied when the launch is queued, so a step needs no device table, no pinned memory and no
// wait.
#pragma once

#include <cuda_runtime.h>

#include "../adam/coefficients.h"
#include "../adam/rounds.h"

namespace opbuild {

constexpr int kThreads = 256;
constexpr int64_t kTile = 4096;  // elements of one tensor that one block takes
constexpr int64_t kMostTiles = INT32_MAX;

// Arguments may fill 4 KB, or 32 KB from CUDA 12.1 with driver 530. CUDA 12 also runs on driver 525.
constexpr int kSlots = CUDART_VERSION >= 13000 ? 256 : 62;

struct Slot {
  Arrays arrays;
  int64_t numel;
  Schedule schedule;
  uint32_t first_tile;
};

struct Batch {
  Slot slots[kSlots];
  Rates rates;
  const float* scale_at;
  double* sums;
  uint32_t format, count, tiles;
};
static_assert(sizeof(Batch) <= (CUDART_VERSION >= 13000 ? 32764 : 4096), "a batch must fit in a launch");

// Calls launch(batch) until every wanted row is covered. A batch holds rows of one format and one group.
template <class Wanted, class Launch>
int for_each_batch(const Call& call, int64_t first, int64_t last, Wanted wanted, Launch launch) {
  const Scratch<bool> packed(call.count);
  if (!packed) return kOutOfMemory;
  const auto waiting = [&](int64_t i) {
    return !packed[i] && takes_part(call.rows[i], call) && wanted(call.rows[i]);
  };
  Scheduler scheduler(call);
  Batch batch{};
  batch.scale_at = call.scale_at;
  for (int64_t lead = first; lead < last; ++lead) {
    if (!waiting(lead)) continue;
    const int32_t group = call.rows[lead].group;
    batch.format = call.rows[lead].format;
    batch.rates = rates_of(call.groups[group], call.scale);
    batch.count = batch.tiles = 0;
    for (int64_t i = lead; i < last && batch.count < kSlots; ++i) {
      const Row& row = call.rows[i];
      if (!waiting(i) || row.format != batch.format) continue;
      if (row.group != group) break;  // a group's rows are adjacent
      const int64_t tiles = (row.numel + kTile - 1) / kTile;
      if (tiles > kMostTiles) return cudaErrorInvalidValue;
      if (batch.tiles + tiles > kMostTiles) break;
      batch.slots[batch.count++] = {row.arrays, row.numel, scheduler.of(i), batch.tiles};
      batch.tiles += uint32_t(tiles);
      packed[i] = true;
    }
    if (const int error = launch(batch)) return error;
  }
  return 0;
}

}  // namespace opbuild
