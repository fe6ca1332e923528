// The kernels that write the cache.
#pragma once

#include "cuda/kernels/layout.cuh"

namespace hf_paged::cuda {

constexpr int kCacheThreads = 256;

// Copies N features of a token's query or key, and rotates them if they are among the first `2 * num_angles`.
template <typename T, int N>
__device__ __forceinline__ void copy_rotated(const WriteKvArgs& args, T* target, const T* source, int feature) {
  if (feature >= 2 * args.num_angles) return Pack<T, N>::load_input(source + feature).store(target + feature);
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
  store_floats(target + feature, own);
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
    const int head = query_item / key_dim;
    T* target =
        static_cast<T*>(args.rotated_query) + (static_cast<int64_t>(token) * args.query.num_heads + head) * key_dim;
    return copy_rotated<T, N>(args, target, head_at<T>(args.query, token, head), query_item % key_dim);
  }

  const int slot = args.batch.slots[token], kv_head = item / width, feature = item % width;
  if (slot < 0) return;
  T* target = CachedHead<T>(args.cache, kv_head).key(slot >> args.cache.block_bits, slot);
  if (feature < key_dim) {
    copy_rotated<T, N>(args, target, head_at<T>(args.key, token, kv_head), feature);
  } else {
    Pack<T, N>::load_input(head_at<T>(args.value, token, kv_head) + feature - key_dim).store(target + feature);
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
static __global__ void __launch_bounds__(kCacheThreads) copy_blocks_kernel(CopyBlocksParams params) {
  uint4* layer = static_cast<uint4*>(params.layers[blockIdx.y]);
  if (!layer) return;
  const int64_t num_words = params.block_bytes[blockIdx.y] / sizeof(uint4);
  const uint4* source = layer + params.pairs[2 * blockIdx.x] * num_words;
  uint4* target = layer + params.pairs[2 * blockIdx.x + 1] * num_words;
  for (int64_t word = blockIdx.z * kCacheThreads + threadIdx.x; word < num_words; word += gridDim.z * kCacheThreads) {
    target[word] = __ldg(source + word);
  }
}

}  // namespace hf_paged::cuda
