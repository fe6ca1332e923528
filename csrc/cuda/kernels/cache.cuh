// The kernels that write the cache.
#pragma once

#include <cmath>

#include "cuda/kernels/layout.cuh"

namespace hf_paged::cuda {

constexpr int kCacheThreads = 256;

// One head of a token's query, key or value, spread over a warp. A lane has N neighbouring features in each pass.
template <typename T, int N>
class WarpHead {
 public:
  __device__ __forceinline__ WarpHead(const T* source, int head_dim) : source_(source), head_dim_(head_dim) {
    for_each([&](int feature, float (&own)[N]) { load_floats(own, source + feature); });
  }

  // Rounds after the norm and after the rotation, as the reference does. N must divide `num_angles`.
  __device__ __forceinline__ void normalize_and_rotate(const HeadNorm& norm, const WriteKvArgs& args) {
    float scale = 0;
    if (norm.weight) {
      float squares = 0;
      for_each([&](int, float (&own)[N]) {
#pragma unroll
        for (int i = 0; i < N; ++i) squares += own[i] * own[i];
      });
      scale = rsqrtf(warp_sum(squares) / head_dim_ + norm.eps);
    }
    const auto normalize = [&](int feature, float (&values)[N]) {
      if (!norm.weight) return;
      float weight[N];
      load_floats(weight, static_cast<const T*>(norm.weight) + feature);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = rounded<T>(values[i] * scale * (weight[i] + norm.weight_offset));
    };
    for_each([&](int feature, float (&own)[N]) {
      normalize(feature, own);
      if (feature >= 2 * args.num_angles) return;
      const bool is_first_half = feature < args.num_angles;
      const int angle = is_first_half ? feature : feature - args.num_angles;
      const int other = is_first_half ? angle + args.num_angles : angle;
      const int64_t token_angles = static_cast<int64_t>(blockIdx.x) * args.num_angles;
      float partner[N], cos[N], sin[N];
      load_floats(partner, source_ + other);
      load_floats(cos, args.cos + token_angles + angle);
      load_floats(sin, args.sin + token_angles + angle);
      normalize(other, partner);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        own[i] = rounded<T>(own[i] * cos[i] + (is_first_half ? -partner[i] : partner[i]) * sin[i]);
      }
    });
  }

  __device__ __forceinline__ void store(T* target) {
    for_each([&](int feature, float (&own)[N]) { store_floats(target + feature, own); });
  }

  // Returns their scale: the least bfloat16 with which they fit in codes up to 127, or NaN if there is none.
  __device__ __forceinline__ float store_codes(int8_t* target) {
    float largest = 0;
    for_each([&](int, float (&own)[N]) {
#pragma unroll
      for (const float value : own) largest = value == value ? fmaxf(largest, fabsf(value)) : INFINITY;
    });
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    }
    const uint32_t exact = __float_as_uint(fmaxf(largest, 1e-30f) / 127);
    const float scale = largest < INFINITY ? __uint_as_float((exact + 0xffff) & 0xffff0000) : NAN;
    for_each([&](int feature, float (&own)[N]) {
#pragma unroll
      for (int i = 0; i < N; ++i) target[feature + i] = __float2int_rn(own[i] / scale);
    });
    return scale;
  }

 private:
  static constexpr int kMaxHeadDim = 256, kPasses = kMaxHeadDim / (kWarpSize * N);

  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int feature = (pass * kWarpSize + threadIdx.x % kWarpSize) * N;
      if (feature < head_dim_) visit(feature, features_[pass]);
    }
  }

  const T* source_;
  int head_dim_;
  float features_[kPasses][N];
};

// The warps take a token's heads in this order: each key and then its value, then the queries if they change.
__host__ __device__ inline int written_heads(const WriteKvArgs& args) {
  return 2 * args.cache.num_kv_heads + (args.rotated_query ? args.query.num_heads : 0);
}

// Grid: x is the token; y and the warp give the head.
template <typename T, typename Stored, int N>
__global__ void __launch_bounds__(kCacheThreads) write_kv_kernel(WriteKvArgs args) {
  follow_previous_kernel();
  const int token = blockIdx.x, item = (blockIdx.y * kCacheThreads + threadIdx.x) / kWarpSize;
  if (item >= written_heads(args)) return;
  const int key_dim = args.cache.key_dim, query_head = item - 2 * args.cache.num_kv_heads, kv_head = item / 2;
  if (query_head >= 0) {
    WarpHead<T, N> query(head_at<T>(args.query, token, query_head), key_dim);
    query.normalize_and_rotate(args.query_norm, args);
    const int64_t row = static_cast<int64_t>(token) * args.query.num_heads + query_head;
    return query.store(static_cast<T*>(args.rotated_query) + row * key_dim);
  }

  const CachedHead<Stored> cached(args.cache, kv_head);
  const int slot = args.batch.slots[token], block = slot >> args.cache.block_bits;
  const bool is_value = item % 2;
  const T* source = is_value ? head_at<T>(args.value, token, kv_head) : head_at<T>(args.key, token, kv_head);
  WarpHead<T, N> head(source, is_value ? args.cache.value_dim : key_dim);
  if (!is_value) head.normalize_and_rotate(args.key_norm, args);
  if (slot < 0) return;
  Stored* target = cached.key(block, slot) + (is_value ? key_dim : 0);
  if constexpr (std::is_same_v<Stored, T>) {
    head.store(target);
  } else {
    const float scale = head.store_codes(target);
    if (threadIdx.x % kWarpSize == 0) cached.scales(block, slot)[is_value] = narrow<__nv_bfloat16>(scale);
  }
}

// The layers' sizes travel with the launch, which saves a copy to the device.
constexpr int kLayersPerCopy = 128;

struct CopyBlocksParams {
  void* const* layers;
  const int32_t* pairs;
  int block_bytes[kLayersPerCopy];
};

// Grid: x is the pair, y the layer; z and the threads share the block's words.
template <typename Word>
__global__ void __launch_bounds__(kCacheThreads) copy_blocks_kernel(CopyBlocksParams params) {
  Word* layer = static_cast<Word*>(params.layers[blockIdx.y]);
  if (!layer) return;
  const int64_t num_words = params.block_bytes[blockIdx.y] / sizeof(Word);
  const Word* source = layer + params.pairs[2 * blockIdx.x] * num_words;
  Word* target = layer + params.pairs[2 * blockIdx.x + 1] * num_words;
  for (int64_t word = blockIdx.z * kCacheThreads + threadIdx.x; word < num_words; word += gridDim.z * kCacheThreads) {
    target[word] = __ldg(source + word);
  }
}

}  // namespace hf_paged::cuda
