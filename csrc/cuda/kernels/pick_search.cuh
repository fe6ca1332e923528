// A thread block's radix select: where a running sum, taken in the order of some keys, reaches a target. The sums are
// of integers, so the order of the atomics changes nothing.
#pragma once

#include "cuda/kernels/elements.cuh"

namespace hf_paged::cuda {

constexpr int kMaxPickThreads = 1024;  // Their number is a power of two.
constexpr int kBinsPerThread = 4, kListedPerThread = 3;

// The start of shared memory. The histogram follows it, and then a list of keys.
struct alignas(16) PickShared {
  uint64_t warp_values[kWarpSize];
  uint32_t found_bin, found_target, num_listed;
  int best_id;

  __device__ __forceinline__ uint32_t* bins() { return reinterpret_cast<uint32_t*>(this + 1); }
  __device__ __forceinline__ uint64_t* list() {
    return reinterpret_cast<uint64_t*>(bins() + kBinsPerThread * blockDim.x);
  }
};

constexpr size_t pick_shared_bytes(int num_threads) {
  return sizeof(PickShared) + num_threads * (kBinsPerThread * sizeof(uint32_t) + kListedPerThread * sizeof(uint64_t));
}

__device__ __forceinline__ PickShared& pick_shared() { return *shared_memory<PickShared>(); }
__device__ __forceinline__ int bit_length(uint64_t value) { return 64 - __clzll(value); }

// Gives lane `i` of every warp the value of warp `i`, or `absent` if there is no such warp.
template <typename T>
__device__ __forceinline__ T across_warps(T value, T absent) {
  T* values = reinterpret_cast<T*>(pick_shared().warp_values);
  const unsigned lane = threadIdx.x % kWarpSize;
  __syncthreads();  // The former values have been read.
  if (lane == 0) values[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return lane < blockDim.x / kWarpSize ? values[lane] : absent;
}

template <typename T>
struct Scan {
  T before, total;
};

template <typename T>
__device__ __forceinline__ Scan<T> warp_scan(T value) {
  Scan<T> scan{0, value};
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T other = __shfl_xor_sync(kAllLanes, scan.total, distance);
    if (threadIdx.x & distance) scan.before += other;
    scan.total += other;
  }
  return scan;
}

template <typename T>
__device__ __forceinline__ Scan<T> block_scan(T value) {
  const Scan<T> lanes = warp_scan(value), warps = warp_scan(across_warps<T>(lanes.total, 0));
  return {__shfl_sync(kAllLanes, warps.before, threadIdx.x / kWarpSize) + lanes.before, warps.total};
}

struct KeyRange {
  uint64_t first, last;

  __device__ __forceinline__ bool has(uint64_t key) const { return last - key <= last - first; }
};

// Looks for the lowest key at which the amounts in `range` add up to `target`, or to their total if that is less. All
// threads hold the same search. `each(add)` calls `add(key, amount)` for a thread's share of the keys in `range`.
struct Search {
  KeyRange range;
  uint32_t target;  // At least 1.

  // Before the first search. Each one leaves the bins empty again.
  __device__ __forceinline__ static void clear_bins() {
    reinterpret_cast<uint4*>(pick_shared().bins())[threadIdx.x] = {};
  }

  __device__ __forceinline__ static int bin_bits() { return bit_length(kBinsPerThread * blockDim.x - 1); }
  __device__ __forceinline__ int range_bits() const { return bit_length(range.last - range.first); }

  // Shrinks the range to one bin of a histogram of its last `1 << bits` keys. The first bin also takes all lower ones.
  template <typename Each>
  __device__ __forceinline__ void narrow(int bits, Each each) {
    PickShared& shared = pick_shared();
    const int shift = max(bits - bin_bits(), 0);
    const uint64_t last_bin = kBinsPerThread * blockDim.x - 1;
    each([&](uint64_t key, uint32_t amount) {
      atomicAdd(shared.bins() + (last_bin - min((range.last - key) >> shift, last_bin)), amount);
    });
    __syncthreads();  // The histogram is complete.
    const uint4 own = reinterpret_cast<uint4*>(shared.bins())[threadIdx.x];
    clear_bins();
    const uint32_t amounts[kBinsPerThread] = {own.x, own.y, own.z, own.w};
    Scan<uint32_t> scan = block_scan(own.x + own.y + own.z + own.w);
    target = min(target, scan.total);
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) {
      if (scan.before < target && target <= scan.before + amounts[i]) {
        shared.found_bin = kBinsPerThread * threadIdx.x + i;
        shared.found_target = target - scan.before;
      }
      scan.before += amounts[i];
    }
    __syncthreads();  // The bin is known.
    target = shared.found_target;
    range.last -= (last_bin - shared.found_bin) << shift;
    if (shared.found_bin && (range.last - range.first) >> shift) range.first = range.last + 1 - (uint64_t{1} << shift);
  }

  template <typename Each>
  __device__ __forceinline__ uint64_t finish(Each each) {
    for (int bits = range_bits(); bits > 0; bits -= bin_bits()) narrow(bits, each);
    return range.last;
  }
};

}  // namespace hf_paged::cuda
