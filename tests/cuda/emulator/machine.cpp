// The scheduler. It makes races show: thread blocks, warps and lanes run in shuffled order, and each warp runs all the
// way to the next barrier before another starts.
#include "machine.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"
#include "fiber.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace hf_paged::cuda {
uint4 shared_words[2 * emulator::kMaxSharedBytes / sizeof(uint4)];  // With room to catch a stray store.
}

namespace emulator {
namespace {

// Where a thread waits: at a warp instruction, at a barrier (no instruction), or at the kernel's end (no line either).
struct Stop {
  WarpInstruction instruction = nullptr;
  Site site{"the kernel's end", 0};

  bool operator!=(const Stop& other) const {
    const bool same_file = site.file == other.site.file || !std::strcmp(site.file, other.site.file);
    return instruction != other.instruction || site.line != other.site.line || !same_file;
  }
};

struct Copy {
  void* target;
  const void* source;
  int source_bytes;
};

struct Thread {
  Stop stop;
  void* operand;
  Thread* next;  // In its warp's present order.
  std::vector<Copy> copies;
  Fiber fiber;
};

Thread threads[kMaxThreads];
int num_started_threads = 0;
Fiber scheduler;
Thread* running;
const Launch* launch;
std::string failure;
std::minstd_rand generator;
unsigned char* const shared_bytes = reinterpret_cast<unsigned char*>(hf_paged::cuda::shared_words);

std::string describe(Site site) { return site.line ? site.file + (":" + std::to_string(site.line)) : site.file; }

void hand_over(Fiber& from, Thread* to) {
  running = to;
  if (to) threadIdx = {static_cast<unsigned>(to - threads), 0, 0};
  from.switch_to(to ? to->fiber : scheduler);
}

void wait_at(const Stop& stop) {
  running->stop = stop;
  hand_over(running->fiber, running->next);
}

void thread_main() {
  for (;;) {
    launch->kernel();
    if (!running->copies.empty()) fault("a thread ended with copies in flight");
    wait_at({});
  }
}

std::vector<int> shuffled(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  return order;
}

bool stopped_together(const Thread* first, int count) {
  for (const Thread* other = first + 1; failure.empty() && other < first + count; ++other) {
    if (other->stop != first->stop) {
      failure =
          "threads diverged: one waits at " + describe(first->stop.site) + ", another at " + describe(other->stop.site);
    }
  }
  return failure.empty();
}

bool run_warp_to_barrier(Thread* lanes) {
  Thread* first = nullptr;
  for (const int lane : shuffled(kLanes)) {
    lanes[lane].next = first;
    first = &lanes[lane];
  }
  for (;;) {
    hand_over(scheduler, first);
    if (!stopped_together(lanes, kLanes)) return false;
    if (!lanes->stop.instruction) return true;
    void* operands[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) operands[lane] = lanes[lane].operand;
    lanes->stop.instruction(operands);
  }
}

bool run_block() {
  std::memset(shared_bytes, kGarbage, launch->shared_bytes);
  do {
    for (const int warp : shuffled(launch->num_threads / kLanes)) {
      if (!run_warp_to_barrier(threads + warp * kLanes)) return false;
    }
    if (!stopped_together(threads, launch->num_threads)) return false;
  } while (threads->stop.site.line);
  return true;
}

bool run_grid() {
  // Not garbage, so that a stray store of NaN shows too. It is NaN all the same, so that a stray load shows.
  const std::vector<uint16_t> fence((sizeof(hf_paged::cuda::shared_words) - launch->shared_bytes) / 2, 0x7ff1);
  std::memcpy(shared_bytes + launch->shared_bytes, fence.data(), 2 * fence.size());
  for (const unsigned index : shuffled(gridDim.x * gridDim.y * gridDim.z)) {
    blockIdx = {index % gridDim.x, index / gridDim.x % gridDim.y, index / gridDim.x / gridDim.y};
    if (!run_block()) return false;
  }
  if (std::memcmp(shared_bytes + launch->shared_bytes, fence.data(), 2 * fence.size())) {
    failure = "a store past the end of shared memory";
  }
  return failure.empty();
}

}  // namespace

std::string run(const Launch& next_launch) {
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  launch = &next_launch;
  gridDim = launch->grid;
  blockDim = dim3(launch->num_threads);
  failure.clear();
  for (; num_started_threads < launch->num_threads; ++num_started_threads) {
    threads[num_started_threads].copies.clear();
    threads[num_started_threads].fiber.restart(thread_main, num_started_threads);
  }
  if (!run_grid()) num_started_threads = 0;  // They are stuck in the middle of the kernel.
  return failure;
}

void fault(const std::string& what, Site site) {
  failure = what + " at " + describe(site);
  hand_over(running->fiber, nullptr);
  std::abort();
}

int compiled_arch() { return launch->compiled_arch; }

void require_shared(const void* address, size_t num_bytes, Site site) {
  const auto offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared_bytes);
  if (offset > launch->shared_bytes || offset + num_bytes > launch->shared_bytes) fault("not in shared memory", site);
  if (offset % num_bytes) fault("misaligned address", site);
}

void block_barrier(Site site) { wait_at({nullptr, site}); }

void warp_collective(WarpInstruction instruction, void* operand, Site site) {
  running->operand = operand;
  wait_at({instruction, site});
}

void start_copy(void* target, const void* source, int source_bytes) {
  std::memset(target, kGarbage, sizeof(uint4));
  running->copies.push_back({target, source, source_bytes});
}

void finish_copies() {
  for (const Copy& copy : running->copies) {
    std::memset(copy.target, 0, sizeof(uint4));
    std::memcpy(copy.target, copy.source, copy.source_bytes);
  }
  running->copies.clear();
}

}  // namespace emulator

// With -fsanitize=alignment the compiler checks every load and store of the kernels, and calls this for a bad one.
extern "C" void __ubsan_handle_type_mismatch_v1(const emulator::Site* site, void*) {
  emulator::fault("misaligned address", *site);
}
