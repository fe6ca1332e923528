// Launches the cache kernels.
#include <algorithm>

#include "cuda/kernels/cache.cuh"
#include "cuda/launch.cuh"

namespace hf_paged::cuda {

void write_kv(Stream stream, const WriteKvArgs& args) {
  constexpr int kRotaryPack = 4;  // Half a head is a multiple of 4 features, though half its rotated part may not be.
  const int pack = args.num_angles % kRotaryPack == 0 ? kRotaryPack : 1;
  const dim3 grid(args.batch.num_tokens, ceil_div(written_features(args) / pack, kCacheThreads));
  const auto kernel = with_element_type(args.cache.dtype, [&](auto zero) {
    return pack == 1 ? &write_kv_kernel<decltype(zero), 1> : &write_kv_kernel<decltype(zero), kRotaryPack>;
  });
  launch("write_kv", kernel, {grid, kCacheThreads}, stream, args);
}

void copy_blocks(Stream stream, const CopyBlocksArgs& args) {
  constexpr int kBytesPerSlice = 4 * kCacheThreads * sizeof(uint4);
  constexpr int kMaxSlices = 64;
  for (size_t first = 0; first < args.block_bytes.size(); first += kLayersPerCopy) {
    const int num_layers = std::min<size_t>(args.block_bytes.size() - first, kLayersPerCopy);
    CopyBlocksParams params{args.layers + first, args.pairs};
    std::copy_n(args.block_bytes.begin() + first, num_layers, params.block_bytes);
    const int largest = *std::max_element(params.block_bytes, params.block_bytes + num_layers);
    const dim3 grid(args.num_pairs, num_layers, std::min(ceil_div(largest, kBytesPerSlice), kMaxSlices));
    launch("copy_blocks", copy_blocks_kernel, {grid, kCacheThreads}, stream, params);
  }
}

}  // namespace hf_paged::cuda
