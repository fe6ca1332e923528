#include "cpu/team.h"

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace hf_paged {
namespace {

constexpr int64_t kMinParallelWork = 1 << 15;
constexpr int kSpins = 1 << 9, kYields = 1 << 10;
constexpr int kTakenBits = 40;

// Two cache lines, since processors fetch them in pairs.
struct alignas(128) Counter {
  std::atomic<uint64_t> value{0};
};

// Spins at first, and then makes way: the thread that we wait for may need this core.
void back_off(int64_t attempt) {
  if (attempt < kSpins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  } else if (attempt < kSpins + kYields) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
}

}  // namespace

struct Team {
  // One for each thread's part: the latest loop to touch it, above the number of tasks taken from it in that loop.
  std::vector<Counter> cursors;
  Counter tasks_done;  // Over all loops.
};

Worker::Worker(Team& team, int index) : index(index), team_(team) {}

void Worker::begin_loop(int64_t count) {
  ++loop_;
  count_ = count;
  tasks_so_far_ += count;
  claimed_ = parts_emptied_ = 0;
}

int64_t Worker::claim() {
  const int num_parts = team_.cursors.size();
  const uint64_t untouched = loop_ << kTakenBits;
  for (; parts_emptied_ < num_parts; ++parts_emptied_) {
    const int part = (index + parts_emptied_) % num_parts;
    const int64_t begin = count_ * part / num_parts, end = count_ * (part + 1) / num_parts;
    std::atomic<uint64_t>& cursor = team_.cursors[part].value;
    for (uint64_t seen = cursor.load(std::memory_order_relaxed);;) {
      // To a worker that has fallen behind, a later loop's cursor reads as far past the end.
      const uint64_t taken = seen < untouched ? 0 : seen - untouched;
      if (taken >= uint64_t(end - begin)) break;
      if (cursor.compare_exchange_weak(seen, untouched + taken + 1, std::memory_order_relaxed)) {
        ++claimed_;
        return begin + taken;
      }
    }
  }
  return -1;
}

void Worker::end_loop() {
  std::atomic<uint64_t>& done = team_.tasks_done.value;
  if (claimed_) done.fetch_add(claimed_, std::memory_order_release);
  for (int64_t attempt = 0; done.load(std::memory_order_acquire) < uint64_t(tasks_so_far_); ++attempt) {
    back_off(attempt);
  }
}

void run_team(int num_threads, void (*body)(const void*, Worker&), const void* context) {
#ifdef _OPENMP
  if (num_threads > 1) {
    Team team{std::vector<Counter>(num_threads), {}};
#pragma omp parallel num_threads(num_threads)
    {
      Worker worker(team, omp_get_thread_num());
      body(context, worker);
    }
    return;
  }
#endif
  Team team{std::vector<Counter>(1), {}};
  Worker worker(team, 0);
  body(context, worker);
}

int threads_for(int64_t work, int num_threads) { return work < kMinParallelWork ? 1 : num_threads; }

}  // namespace hf_paged
