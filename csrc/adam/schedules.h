// Gives the host the schedule of each row of a call.
#pragma once

#include "../abi.h"

namespace opbuild {

// Remembers the last answer, since neighbouring rows nearly always share a group and a step.
class Schedules {
 public:
  explicit Schedules(const Call& call) : call_(call) {}

  Schedule of(int64_t index) {
    const Row& row = call_.rows[index];
    if (row.group != group_ || row.step != step_) {
      last_ = schedule_of(call_.groups[group_ = row.group], step_ = row.step);
    }
    return last_;
  }

 private:
  const Call& call_;
  int32_t group_ = -1;
  int64_t step_ = 0;
  Schedule last_{};
};

}  // namespace opbuild
