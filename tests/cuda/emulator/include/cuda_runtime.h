// Stands in for CUDA's header, with as much of the language and the runtime as csrc/cuda uses.
#pragma once

#include <math.h>
#include <string.h>

#include <utility>

#include "machine.h"
#include "warp.h"

#define __global__
#define __device__
#define __host__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct alignas(8) uint2 {
  unsigned x, y;
};

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }

template <typename T>
T min(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
T max(T a, T b) {
  return a > b ? a : b;
}

inline int __clzll(long long value) { return value ? __builtin_clzll(value) : 64; }
inline unsigned __float2uint_rn(float value) { return llrintf(value); }
inline unsigned long long __float2ull_rn(float value) { return llrintf(value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline int __float2int_rn(float value) { return value == value ? lrintf(value) : 0; }

inline float __uint_as_float(unsigned bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

inline unsigned __float_as_uint(float value) {
  unsigned bits;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

template <typename T>
T __ldg(const T* address) {
  return *address;
}

inline void __syncthreads(emulator::Site site = {}) { emulator::block_barrier(site); }

template <typename T>
T __shfl_sync(unsigned lanes, T value, int source_lane, emulator::Site site = {}) {
  if (lanes != 0xffffffff || source_lane < 0 || source_lane >= emulator::kLanes)
    emulator::fault("invalid shuffle", site);
  emulator::Shuffle operands{0, source_lane, 0};
  memcpy(&operands.value, &value, sizeof(T));
  emulator::warp_collective(emulator::shuffle, &operands, site);
  memcpy(&value, &operands.result, sizeof(T));
  return value;
}

template <typename T>
T __shfl_xor_sync(unsigned lanes, T value, int lane_mask, emulator::Site site = {}) {
  return __shfl_sync(lanes, value, threadIdx.x % emulator::kLanes ^ lane_mask, site);
}

// Threads take turns, in shuffled order.
template <typename T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}

inline int atomicMin(int* address, int value) { return std::exchange(*address, min(*address, value)); }

enum cudaError_t {
  cudaSuccess,
  cudaErrorInsufficientDriver,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorUnknown,
};
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
using cudaStream_t = struct CUstream_st*;

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization };

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

struct cudaFuncAttributes {
  int ptxVersion, binaryVersion;
};

namespace emulator {
cudaError_t enqueue(std::function<void()> kernel, const cudaLaunchConfig_t& config);
cudaFuncAttributes kernel_attributes();
}  // namespace emulator

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

template <typename Params>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)(Params)) {
  *attributes = emulator::kernel_attributes();
  return cudaSuccess;
}

// Runs the kernel before it returns, so it also reports the faults that a card reports later.
template <typename Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params), Params params) {
  static_assert(sizeof(Params) <= 4096, "a kernel takes at most 4 KB of arguments");
  return emulator::enqueue([kernel, params] { kernel(params); }, *config);
}
