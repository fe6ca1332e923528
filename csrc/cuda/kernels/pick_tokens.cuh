// How a thread block reads one row of logits, and the order in which the filters keep its tokens.
#pragma once

#include <cfloat>

#include "cuda/kernels/pick_search.cuh"

namespace hf_paged::cuda {

// A thread has a run of four 16-byte loads in flight.
constexpr int kPackLength = 4, kRunLength = 16, kWarpRunLength = kRunLength * kWarpSize;
constexpr int kIdBits = 23;
constexpr uint32_t kIdMask = (1 << kIdBits) - 1;

// Each warp has a segment of consecutive ids. Which thread reads a token does not depend on the row's alignment.
struct LogitsRow {
  const float* logits;
  int size;

  __device__ __forceinline__ int segment_length() const {
    return ceil_div(size, kRunLength * blockDim.x) * kWarpRunLength;
  }

  // How far element `i` of a thread's run lies from its first. The lanes of a warp take turns, a pack each.
  __device__ __forceinline__ static int offset(int i) {
    return i / kPackLength * kPackLength * kWarpSize + i % kPackLength;
  }

  // Past the row's end there is -inf.
  __device__ __forceinline__ void load_run(int start, float (&values)[kRunLength]) const {
    const float* source = logits + start;
    if (reinterpret_cast<uintptr_t>(logits) % sizeof(uint4) == 0 && offset(kRunLength - 1) < size - start) {
#pragma unroll
      for (int i = 0; i < kRunLength; i += kPackLength) {
        float pack[kPackLength];
        Pack<float, kPackLength>::load(source + offset(i)).to_floats(pack);
#pragma unroll
        for (int j = 0; j < kPackLength; ++j) values[i + j] = pack[j];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) values[i] = offset(i) < size - start ? source[offset(i)] : -INFINITY;
    }
  }

  // Calls `visit(start, values)` for this thread's runs, in the order of their ids.
  template <typename Visit>
  __device__ __forceinline__ void each_run(Visit visit) const {
    const int length = segment_length(), first = threadIdx.x / kWarpSize * length, end = min(first + length, size);
#pragma unroll 1
    for (int start = first + threadIdx.x % kWarpSize * kPackLength; start < end; start += kWarpRunLength) {
      float values[kRunLength];
      load_run(start, values);
      visit(start, values);
    }
  }
};

// The tokens of a row that has a distribution. A token's gap is how far its logit lies below the best, and its key is
// the bits of its gap and then its inverted id. So in the order of their keys the likeliest come first, and among
// equals the highest id, and each filter keeps the keys up to a limit.
struct RankedTokens {
  LogitsRow row;
  float best, own_best;  // Of the row, and of this thread's share.
  float scale;           // A token's weight is 2 to the power of `-scale * gap`.
  int num_listed = -1;   // Unless it is negative, only these keys in shared memory count.

  __device__ __forceinline__ bool is_listed() const { return num_listed >= 0; }
  __device__ __forceinline__ float gap(float logit) const { return fabsf(best - logit); }
  __device__ __forceinline__ float weight(float gap) const { return exp2f(-scale * gap); }
  __device__ __forceinline__ float gap_of(uint64_t key) const { return __uint_as_float(key >> kIdBits); }
  __device__ __forceinline__ int id_of(uint64_t key) const { return ~key & kIdMask; }

  __device__ __forceinline__ uint64_t key(float gap, int id) const {
    return uint64_t{__float_as_uint(gap)} << kIdBits | (kIdMask - id);
  }

  // The limit that keeps the tokens of at least this weight.
  __device__ __forceinline__ uint64_t limit_at(float weight) const {
    return key(fminf(__fdividef(fabsf(log2f(fminf(weight, 1))), scale), FLT_MAX), 0);
  }

  // These call `visit(key, gap)` for this thread's share of the tokens in `range`.

  template <typename Visit>
  __device__ __forceinline__ void each_listed(KeyRange range, Visit visit) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < num_listed; i += blockDim.x) {
      const uint64_t listed = pick_shared().list()[i];
      if (range.has(listed)) visit(listed, gap_of(listed));
    }
  }

  // Most threads have nothing near the best of a peaked distribution, and then read nothing.
  template <typename Visit>
  __device__ __forceinline__ void each_in_row(KeyRange range, Visit visit) const {
    const float least = gap_of(range.first), most = gap_of(range.last);
    if (gap(own_best) > most) return;
    row.each_run([&](int start, const float (&values)[kRunLength]) {
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) {
        const float own_gap = gap(values[i]);
        if (own_gap < least || own_gap > most) continue;
        const uint64_t own_key = key(own_gap, start + row.offset(i));
        if (range.has(own_key)) visit(own_key, own_gap);
      }
    });
  }

  // Copies the keys in `range` from the row to shared memory, in any order, if they fit there.
  __device__ __forceinline__ void try_listing(KeyRange range) {
    PickShared& shared = pick_shared();
    const uint32_t capacity = kListedPerThread * blockDim.x;
    __syncthreads();  // The former list has been read.
    if (threadIdx.x == 0) shared.num_listed = 0;
    __syncthreads();
    each_in_row(range, [&](uint64_t key, float) {
      const uint32_t place = atomicAdd(&shared.num_listed, 1u);
      if (place < capacity) shared.list()[place] = key;
    });
    __syncthreads();  // The list is complete.
    if (shared.num_listed <= capacity) num_listed = shared.num_listed;
  }
};

}  // namespace hf_paged::cuda
