// The launchers' common ground: the device, the checked launch, and the choice of element type and pack size.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <initializer_list>

#include "cuda/api.h"

namespace hf_paged::cuda {

void check(cudaError_t status, const char* action);

// The caller holds torch's device guard, which puts the former device back.
void make_current(int device);

struct LaunchShape {
  dim3 grid;
  int num_threads;
  size_t shared_bytes = 0;  // Within 48 KB, which every card grants unasked.
  // From sm_90 it may then start before the kernel ahead has ended. So each thread must call `follow_previous_kernel`.
  bool starts_early = false;
};

constexpr bool kStartsEarly = true;

template <typename Params>
void launch(const char* name, void (*kernel)(Params), const LaunchShape& shape, Stream stream, Params params) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  make_current(stream.device);
  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = dim3(shape.num_threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream.handle);
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &early;
  config.numAttrs = shape.starts_early && device_info(stream.device).compiled_arch >= 90;
  check(cudaLaunchKernelEx(&config, kernel, params), name);
}

// Calls `body` with a value of the type that `dtype` names.
template <typename Body>
auto with_element_type(DType dtype, Body body) {
  if (dtype == DType::kFloat16) return body(__half());
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16());
  return body(float());
}

template <typename T>
constexpr int kWidePack = sizeof(uint4) / sizeof(T);

// How many elements a thread can load at once from each of these rows of `width`: 16 bytes of them, or else one.
template <typename T>
int pack_size(int width, std::initializer_list<Rows> inputs) {
  const auto aligned = [](const Rows& rows) {
    return reinterpret_cast<uintptr_t>(rows.data) % sizeof(uint4) == 0 && rows.stride % kWidePack<T> == 0;
  };
  return width % kWidePack<T> == 0 && std::all_of(inputs.begin(), inputs.end(), aligned) ? kWidePack<T> : 1;
}

}  // namespace hf_paged::cuda
