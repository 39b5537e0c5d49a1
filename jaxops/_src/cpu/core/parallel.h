// The parallel loop that every kernel uses.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

namespace jaxops {

// Threads lent by the caller. A scheduled task may start late, or only after the loop has ended.
struct Pool {
  int threads = 1;
  std::function<void(std::function<void()>)> schedule;
  double work_per_worker = 1e6;  // the multiply-adds that repay waking a thread

  // How many threads to use for a job that takes as long as `work` multiply-adds. Callers count
  // moving one value through memory as about 16.
  int workers_for(double work) const {
    return static_cast<int>(
        std::clamp(work / work_per_worker, 1.0, static_cast<double>(std::max(threads, 1))));
  }
};

using PhaseBody = std::function<void(int64_t phase, int64_t task, int worker)>;

// Runs every task of each phase before any of the next. `worker` is below `workers`, and no two
// threads hold the same one, so it can index scratch memory. Results must not depend on it.
void parallel_phases(const Pool& pool, int workers, int64_t phases, int64_t tasks,
                     const PhaseBody& body);

template <class Body>
void parallel_for(const Pool& pool, int workers, int64_t tasks, const Body& body) {
  parallel_phases(pool, workers, 1, tasks,
                  [&](int64_t, int64_t task, int worker) { body(task, worker); });
}

// The half-open interval [begin, end).
struct Range {
  int64_t begin, end;

  // Cuts [0, size) into `parts` nearly equal parts, and returns one. The larger ones come first.
  static Range part(int64_t size, int64_t parts, int64_t index) {
    const int64_t each = size / parts, extra = size % parts;
    const int64_t begin = index * each + std::min(index, extra);
    return {begin, begin + each + (index < extra)};
  }
  int64_t size() const { return end - begin; }
};

}  // namespace jaxops
