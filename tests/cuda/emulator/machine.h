// The emulated GPU. A thread is a fiber that runs until it has to meet the rest of its warp or of its thread block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

struct uint3 {
  unsigned x, y, z;
};

struct dim3 : uint3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : uint3{x, y, z} {}
};

extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int kLanes = 32;
constexpr int kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 48 << 10;
constexpr unsigned char kGarbage = 0xff;  // NaN in every floating-point type.

// A place in the source. As a default argument it is the caller's.
struct Site {
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
  const char* file;
  int line;
};

struct Launch {
  dim3 grid;
  int num_threads;
  size_t shared_bytes;
  int compiled_arch;
  std::function<void()> kernel;
};

// Runs the whole grid, one launch at a time. Returns what the kernel did wrong, or nothing.
std::string run(const Launch& launch);

// The rest is for the running thread.

// Stops the launch.
[[noreturn]] void fault(const std::string& what, Site site = {});

int compiled_arch();
void require_shared(const void* address, size_t num_bytes, Site site);
void block_barrier(Site site);

// Waits for the whole warp to reach `site`. Then `instruction` runs once, on all the lanes' operands.
using WarpInstruction = void (*)(void* const (&operands)[kLanes]);
void warp_collective(WarpInstruction instruction, void* operand, Site site);

// The target holds garbage from now until this thread's `finish_copies`.
void start_copy(void* target, const void* source, int source_bytes);
void finish_copies();

}  // namespace emulator
