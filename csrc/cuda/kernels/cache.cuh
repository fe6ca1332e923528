// The kernels that write the cache.
#pragma once

#include "cuda/kernels/layout.cuh"

namespace hf_paged::cuda {

constexpr int kCacheThreads = 256;
constexpr int kRotaryPack = 4;  // Half a head is a multiple of 4 features, not always of 8.

// Copies the features at `feature` in both halves of a head, rotating them if `cos` is not null.
template <typename T>
__device__ __forceinline__ void copy_rotated(T* target, const T* source, int feature, int half_dim, const float* cos,
                                             const float* sin) {
  using Features = Pack<T, kRotaryPack>;
  Features first = Features::load_input(source + feature), second = Features::load_input(source + half_dim + feature);
  if (cos) {
    float x[kRotaryPack], y[kRotaryPack], c[kRotaryPack], s[kRotaryPack];
    first.to_floats(x);
    second.to_floats(y);
    load_floats(c, cos + feature);
    load_floats(s, sin + feature);
#pragma unroll
    for (int i = 0; i < kRotaryPack; ++i) {
      const float rotated_x = x[i] * c[i] - y[i] * s[i];
      y[i] = y[i] * c[i] + x[i] * s[i];
      x[i] = rotated_x;
    }
    first = Features::from_floats(x);
    second = Features::from_floats(y);
  }
  first.store(target + feature);
  second.store(target + half_dim + feature);
}

// A token's heads in the order that the threads take them: keys, values, then the queries if they turn.
__host__ __device__ inline int written_heads(const WriteKvArgs& args) {
  return 2 * args.cache.num_kv_heads + (args.cos ? args.query.num_heads : 0);
}

__host__ __device__ inline int write_threads_per_head(const Cache& cache) { return cache.head_dim / 2 / kRotaryPack; }

// Grid: x is the token; y and the thread give the head and its features.
template <typename T>
__global__ void __launch_bounds__(kCacheThreads) write_kv_kernel(WriteKvArgs args) {
  const int token = blockIdx.x, item = blockIdx.y * kCacheThreads + threadIdx.x;
  const int threads_per_head = write_threads_per_head(args.cache);
  const int head = item / threads_per_head, feature = item % threads_per_head * kRotaryPack;
  if (head >= written_heads(args)) return;

  const int num_kv_heads = args.cache.num_kv_heads, half_dim = args.cache.head_dim / 2;
  const float* cos = args.cos ? args.cos + static_cast<int64_t>(token) * half_dim : nullptr;
  const float* sin = args.cos ? args.sin + static_cast<int64_t>(token) * half_dim : nullptr;
  if (const int query_head = head - 2 * num_kv_heads; query_head >= 0) {
    const int64_t row = static_cast<int64_t>(token) * args.query.num_heads + query_head;
    T* target = static_cast<T*>(args.rotated_query) + row * args.cache.head_dim;
    copy_rotated(target, head_at<T>(args.query, token, query_head), feature, half_dim, cos, sin);
    return;
  }

  const int slot = args.batch.slots[token];
  if (slot < 0) return;
  const int block = slot >> args.cache.block_bits, kv_head = head % num_kv_heads;
  const CachedHead<T> cached(args.cache, kv_head);
  if (head < num_kv_heads) {
    copy_rotated(cached.key(block, slot), head_at<T>(args.key, token, kv_head), feature, half_dim, cos, sin);
  } else {
    const T* value = head_at<T>(args.value, token, kv_head);
    copy_rotated(cached.value(block, slot), value, feature, half_dim, nullptr, nullptr);
  }
}

// Grid: x is the pair, y the layer; z and the threads share the block's words.
static __global__ void __launch_bounds__(kCacheThreads) copy_blocks_kernel(CopyBlocksArgs args) {
  uint4* layer = static_cast<uint4*>(args.layers[blockIdx.y]);
  if (!layer) return;
  const int64_t num_words = args.block_bytes / sizeof(uint4);
  const uint4* source = layer + args.pairs[2 * blockIdx.x] * num_words;
  uint4* target = layer + args.pairs[2 * blockIdx.x + 1] * num_words;
  for (int64_t word = blockIdx.z * kCacheThreads + threadIdx.x; word < num_words; word += gridDim.z * kCacheThreads) {
    target[word] = __ldg(source + word);
  }
}

}  // namespace hf_paged::cuda
