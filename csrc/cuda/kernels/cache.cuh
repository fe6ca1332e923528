// The kernels that write the cache.
#pragma once

#include <cmath>

#include "cuda/kernels/layout.cuh"

namespace hf_paged::cuda {

constexpr int kCacheThreads = 256;

// N features of a token's query or key, rotated if they are among the first `2 * num_angles`.
template <typename T, int N>
__device__ __forceinline__ Pack<T, N> load_rotated(const WriteKvArgs& args, const T* source, int feature) {
  if (feature >= 2 * args.num_angles) return Pack<T, N>::load_input(source + feature);
  const bool is_first_half = feature < args.num_angles;
  const int angle = is_first_half ? feature : feature - args.num_angles;
  const int64_t token_angles = static_cast<int64_t>(blockIdx.x) * args.num_angles;
  float own[N], partner[N], cos[N], sin[N];
  load_floats(own, source + feature);
  load_floats(partner, source + (is_first_half ? angle + args.num_angles : angle));
  load_floats(cos, args.cos + token_angles + angle);
  load_floats(sin, args.sin + token_angles + angle);
#pragma unroll
  for (int i = 0; i < N; ++i) own[i] = own[i] * cos[i] + (is_first_half ? -partner[i] : partner[i]) * sin[i];
  return Pack<T, N>::from_floats(own);
}

template <typename T, int N>
__device__ __forceinline__ void rotate_query(const WriteKvArgs& args, int head, int feature) {
  const int64_t row = static_cast<int64_t>(blockIdx.x) * args.query.num_heads + head;
  T* target = static_cast<T*>(args.rotated_query) + row * args.cache.key_dim;
  load_rotated<T, N>(args, head_at<T>(args.query, blockIdx.x, head), feature).store(target + feature);
}

// The threads take a token's features in this order: each key with its value, then the queries if they turn.
__host__ __device__ inline int cached_features(const Cache& cache) {
  return cache.num_kv_heads * (cache.key_dim + cache.value_dim);
}

__host__ __device__ inline int written_features(const WriteKvArgs& args) {
  return cached_features(args.cache) + (args.num_angles ? args.query.num_heads * args.cache.key_dim : 0);
}

// Grid: x is the token; y and the thread give N of its features. N must divide `num_angles`.
template <typename T, int N>
__global__ void __launch_bounds__(kCacheThreads) write_kv_kernel(WriteKvArgs args) {
  const int token = blockIdx.x, item = (blockIdx.y * kCacheThreads + threadIdx.x) * N;
  if (item >= written_features(args)) return;

  const int key_dim = args.cache.key_dim, width = key_dim + args.cache.value_dim;
  if (const int query_item = item - cached_features(args.cache); query_item >= 0) {
    return rotate_query<T, N>(args, query_item / key_dim, query_item % key_dim);
  }

  const int slot = args.batch.slots[token], kv_head = item / width, feature = item % width;
  if (slot < 0) return;
  T* target = CachedHead<T>(args.cache, kv_head).key(slot >> args.cache.block_bits, slot);
  if (feature < key_dim) {
    load_rotated<T, N>(args, head_at<T>(args.key, token, kv_head), feature).store(target + feature);
  } else {
    Pack<T, N>::load_input(head_at<T>(args.value, token, kv_head) + feature - key_dim).store(target + feature);
  }
}

// The least bfloat16 with which a head of this largest magnitude fits in codes up to 127. NaN if there is none.
__device__ __forceinline__ float int8_scale(float largest) {
  const uint32_t exact = __float_as_uint(fmaxf(largest, 1e-30f) / 127);
  return largest < INFINITY ? __uint_as_float((exact + 0xffff) & 0xffff0000) : NAN;
}

// The warps take a token's heads in this order: each key and then its value, then the queries if they turn.
__host__ __device__ inline int written_heads(const WriteKvArgs& args) {
  return 2 * args.cache.num_kv_heads + (args.num_angles ? args.query.num_heads : 0);
}

// Grid: x is the token; y and the warp give the head. N must divide `num_angles`.
template <typename T, int N>
__global__ void __launch_bounds__(kCacheThreads) write_int8_kv_kernel(WriteKvArgs args) {
  constexpr int kMaxHeadDim = 256, kPasses = kMaxHeadDim / (kWarpSize * N);
  const int token = blockIdx.x, item = (blockIdx.y * kCacheThreads + threadIdx.x) / kWarpSize;
  const int first_feature = threadIdx.x % kWarpSize * N, key_dim = args.cache.key_dim;
  if (item >= written_heads(args)) return;
  if (const int head = item - 2 * args.cache.num_kv_heads; head >= 0) {
    for (int at = first_feature; at < key_dim; at += kWarpSize * N) rotate_query<T, N>(args, head, at);
    return;
  }

  const int slot = args.batch.slots[token], kv_head = item / 2;
  if (slot < 0) return;
  const bool is_value = item % 2;
  const int head_dim = is_value ? args.cache.value_dim : key_dim;
  float features[kPasses][N], largest = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int feature = first_feature + pass * kWarpSize * N;
    if (feature >= head_dim) break;
    if (is_value) {
      load_floats(features[pass], head_at<T>(args.value, token, kv_head) + feature);
    } else {
      load_rotated<T, N>(args, head_at<T>(args.key, token, kv_head), feature).to_floats(features[pass]);
    }
#pragma unroll
    for (const float own : features[pass]) largest = own == own ? fmaxf(largest, fabsf(own)) : INFINITY;
  }
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }

  const CachedHead<int8_t> cached(args.cache, kv_head);
  const int block = slot >> args.cache.block_bits;
  const float scale = int8_scale(largest);
  if (first_feature == 0) cached.scales(block, slot)[is_value] = narrow<__nv_bfloat16>(scale);
  int8_t* codes = cached.key(block, slot) + (is_value ? key_dim : 0);
#pragma unroll
  for (int i = 0; i < kPasses * N; ++i) {
    const int feature = first_feature + i / N * kWarpSize * N + i % N;
    if (feature < head_dim) codes[feature] = __float2int_rn(features[i / N][i % N] / scale);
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
