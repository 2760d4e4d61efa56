// Shares the elements of many tensors out among threads, evenly whatever the tensors' sizes.
#pragma once

#include "../abi.h"
#include "team.h"

namespace opbuild {

// The rows are laid end to end on one line, which is cut into blocks. Each thread starts on a stretch of its
// own, which keeps the same data in the same core's cache from step to step, and then helps the others.
class Sweep {
 public:
  // Each row starts at a multiple of this, so a cut never splits a vector.
  static constexpr int64_t kAlignment = 64;
  static constexpr int64_t kBlock = 131072;  // long, for the prefetcher's sake

  explicit Sweep(const Call& call) : call_(call), starts_(call.count + 1), stretches_(call.threads) {}
  explicit operator bool() const { return starts_ && stretches_; }

  template <class Wanted>
  void lay_out(int64_t first, int64_t last, Wanted wanted) {
    first_ = first;
    last_ = last;
    int64_t at = 0;
    for (int64_t i = first; i < last; ++i) {
      starts_[i] = at;
      const Row& row = call_.rows[i];
      if (takes_part(row, call_) && wanted(row)) at += (row.numel + kAlignment - 1) / kAlignment * kAlignment;
    }
    starts_[last] = at;
  }

  int64_t length() const { return starts_[last_]; }
  int64_t blocks(int64_t block_size) const { return (length() + block_size - 1) / block_size; }

  // Whether this row has elements on the line, and begins before `to`.
  bool starts_before(int64_t row, int64_t to) const {
    return row < last_ && starts_[row] < to && starts_[row] < starts_[row + 1];
  }

  // Calls visit(from, to) for stretches that cover the line once. Each starts at a multiple of `grain`.
  template <class Visit>
  void run(int64_t grain, Visit visit) {
    // One thread or all of them: libgomp ends the threads that a smaller team leaves out, and torch would
    // have to start them again.
    const int size = length() < kWorthThreads ? 1 : call_.threads;
    const int64_t grains = blocks(grain);
    // Short work is split once and for all: there, helping would cost more in cache traffic than it saves.
    const bool help = size > 1 && length() / size >= 4 * kBlock;
    const int64_t count = blocks(kBlock);
    for (int t = 0; help && t < size; ++t) stretches_[t] = {count * t / size, count * (t + 1) / size, {}};
    const auto work = [=, stretches = &stretches_[0]](int member, int members) {
      if (!help) return visit(grains * member / members * grain, grains * (member + 1) / members * grain);
      for (int t = 0; t < size; ++t) {
        Stretch& stretch = stretches[(member + t) % size];
        while (__atomic_load_n(&stretch.next, __ATOMIC_RELAXED) < stretch.end) {
          const int64_t block = __atomic_fetch_add(&stretch.next, 1, __ATOMIC_RELAXED);
          if (block < stretch.end) visit(block * kBlock, (block + 1) * kBlock);
        }
      }
    };
    Team<decltype(work)>{work, size}.run();
  }

  // Calls visit(row, begin, end) for each tensor's part of a stretch.
  template <class Visit>
  void for_each_piece(int64_t from, int64_t to, Visit visit) const {
    int64_t low = first_, high = last_;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (starts_[middle] <= from ? low : high) = middle;
    }
    for (int64_t i = low; from < to && i < last_ && starts_[i] < to; ++i) {
      if (starts_[i + 1] == starts_[i]) continue;
      const int64_t numel = call_.rows[i].numel, begin = from - starts_[i], end = to - starts_[i];
      visit(i, begin > 0 ? begin : 0, end < numel ? end : numel);
    }
  }

 private:
  struct Stretch {
    int64_t next, end;
    char own_cache_line[112];
  };

  const Call& call_;
  Scratch<int64_t> starts_;
  Scratch<Stretch> stretches_;
  int64_t first_ = 0, last_ = 0;
};

}  // namespace opbuild
