// Launches the cache kernels.
#include <algorithm>

#include "cuda/kernels/cache.cuh"
#include "cuda/launch.cuh"

namespace hf_paged::cuda {

void write_kv(Stream stream, const WriteKvArgs& args) {
  const int threads_per_token = written_heads(args) * write_threads_per_head(args.cache);
  const dim3 grid(args.batch.num_tokens, ceil_div(threads_per_token, kCacheThreads));
  const auto kernel = with_element_type(args.cache.dtype, [](auto zero) { return &write_kv_kernel<decltype(zero)>; });
  launch("write_kv", kernel, {grid, kCacheThreads}, stream, args);
}

void copy_blocks(Stream stream, const CopyBlocksArgs& args) {
  constexpr int kBytesPerSlice = 4 * kCacheThreads * sizeof(uint4);
  constexpr int64_t kMaxSlices = 64;
  const dim3 grid(args.num_pairs, args.num_layers, std::min(ceil_div(args.block_bytes, kBytesPerSlice), kMaxSlices));
  launch("copy_blocks", copy_blocks_kernel, {grid, kCacheThreads}, stream, args);
}

}  // namespace hf_paged::cuda
