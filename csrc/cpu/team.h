// Threads that share a series of loops inside one parallel region.
//
// Each thread has a contiguous part of every loop, so that it streams through memory, and then helps with the others'.
// A loop ends when its tasks are done, not when all threads have arrived: one that the system has put aside holds
// nobody up unless it is in the middle of a task.
#pragma once

#include <cstdint>

namespace hf_paged {

struct Team;

class Worker {
 public:
  Worker(Team& team, int index);

  // Calls `task(i)` once, on some thread, for every i below `count`, and returns when all those calls have.
  // Every worker must run the same loops, and touch shared data only inside their tasks.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    begin_loop(count);
    for (int64_t i; (i = claim()) >= 0;) task(i);
    end_loop();
  }

  const int index;

 private:
  void begin_loop(int64_t count);
  int64_t claim();
  void end_loop();

  Team& team_;
  uint64_t loop_ = 0;
  int64_t count_ = 0, claimed_ = 0, tasks_so_far_ = 0;
  int parts_emptied_ = 0;
};

void run_team(int num_threads, void (*body)(const void* context, Worker&), const void* context);

// The templates here are only ever given lambdas, whose types keep each instruction set's copy apart.
template <class Body>
void run_team(int num_threads, const Body& body) {
  run_team(
      num_threads, [](const void* context, Worker& worker) { (*static_cast<const Body*>(context))(worker); }, &body);
}

// All threads, or one if `work` (in elements touched) would not pay for waking them. Never a number in between:
// OpenMP would end the spare threads, and start them again for the next call.
int threads_for(int64_t work, int num_threads);

}  // namespace hf_paged
