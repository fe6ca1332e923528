// Every call into the CUDA runtime, apart from the launch itself.
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda/launch.cuh"

namespace hf_paged::cuda {

// Never launched. It is built for the same architectures as the others, so the driver picks the same one for it.
__global__ void architecture_probe(int) {}

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  std::string message = std::string("CUDA failed in ") + action + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Reinstall hf-paged from source with this card in TORCH_CUDA_ARCH_LIST.";
  } else if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    message += ". Update the driver, or reinstall hf-paged from source with CUDA_HOME at an older toolkit.";
  }
  throw std::runtime_error(message);
}

void make_current(int device) {
  int current = 0;
  check(cudaGetDevice(&current), "cudaGetDevice");
  if (current != device) check(cudaSetDevice(device), "cudaSetDevice");
}

DeviceInfo device_info(int device) {
  static std::mutex mutex;
  static std::map<int, DeviceInfo> known;
  const std::lock_guard<std::mutex> lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;

  make_current(device);
  int num_sms = 0;
  check(cudaDeviceGetAttribute(&num_sms, cudaDevAttrMultiProcessorCount, device), "cudaDeviceGetAttribute");
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, architecture_probe), "cudaFuncGetAttributes");
  return known[device] = {num_sms, attributes.ptxVersion};
}

}  // namespace hf_paged::cuda
