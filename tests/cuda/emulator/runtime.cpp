// The few calls of the CUDA runtime that the launchers make, and the switches that the tests reach through ctypes.
#include <atomic>
#include <iterator>
#include <vector>

#include "cuda_runtime.h"

namespace emulator {
namespace {

struct Card {
  int num_sms, arch, compiled_arch;
};

// By device index; `Card` in tests/cuda/emulation.py names them. Each has one stream, whose handle is its index plus 1.
constexpr Card kCards[] = {{2, 80, 80}, {2, 75, 75}, {2, 90, 75}, {132, 90, 90}};

thread_local int current_device = 0;
thread_local std::string last_error;
thread_local bool capturing = false;
thread_local std::vector<Launch> graph;
std::atomic<int64_t> num_launches;

cudaError_t result(const std::string& error) {
  last_error = error;
  return error.empty() ? cudaSuccess : cudaErrorUnknown;
}

std::string refusal(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  if (reinterpret_cast<intptr_t>(stream) != current_device + 1) return "the stream is not the current device's";
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) return "invalid grid";
  if (!block.x || block.x > kMaxThreads) return "invalid thread block";
  if (block.x % kLanes || block.y != 1 || block.z != 1) return "only whole warps along x are emulated";
  return shared_bytes > kMaxSharedBytes ? "too much shared memory" : "";
}

}  // namespace

cudaError_t enqueue(std::function<void()> kernel, const cudaLaunchConfig_t& config) {
  const auto& [grid, block, shared_bytes, stream, attributes, num_attributes] = config;
  if (const std::string error = refusal(grid, block, shared_bytes, stream); !error.empty()) return result(error);
  ++num_launches;
  const Launch launch{grid, static_cast<int>(block.x), shared_bytes, kCards[current_device].compiled_arch, kernel};
  if (capturing) graph.push_back(launch);
  return result(capturing ? "" : run(launch));
}

cudaFuncAttributes kernel_attributes() { return {kCards[current_device].compiled_arch, kCards[current_device].arch}; }

}  // namespace emulator

using namespace emulator;

const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (static_cast<size_t>(device) >= std::size(kCards)) return result("invalid device ordinal");
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device) {
  *value = kCards[device].num_sms;
  return cudaSuccess;
}

#pragma GCC visibility push(default)
extern "C" {

int64_t count_launches() { return num_launches; }

// As in a CUDA graph, a captured launch does not run, and keeps its grid and a copy of its arguments.
void set_capturing(bool on) {
  if (on) graph.clear();
  capturing = on;
}

// Returns what went wrong, or an empty string.
const char* replay() {
  last_error.clear();
  for (const Launch& launch : graph) {
    if (result(run(launch)) != cudaSuccess) break;
  }
  return last_error.c_str();
}
}
#pragma GCC visibility pop
