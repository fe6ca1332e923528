// Launches the cache kernels.
#include <algorithm>

#include "cuda/kernels/cache.cuh"
#include "cuda/launch.cuh"

namespace hf_paged::cuda {

void write_kv(Stream stream, const WriteKvArgs& args) {
  constexpr int kRotaryPack = 4;  // Half a head is a multiple of 4 features, though half its rotated part may not be.
  const int pack = args.num_angles % kRotaryPack == 0 ? kRotaryPack : 1;
  const dim3 grid(args.batch.num_tokens, ceil_div(written_heads(args) * kWarpSize, kCacheThreads));
  const auto kernel = with_element_type(args.cache.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (args.cache.is_int8)
      return pack == 1 ? &write_kv_kernel<T, int8_t, 1> : &write_kv_kernel<T, int8_t, kRotaryPack>;
    return pack == 1 ? &write_kv_kernel<T, T, 1> : &write_kv_kernel<T, T, kRotaryPack>;
  });
  launch("write_kv", kernel, {grid, kCacheThreads, 0, kStartsEarly}, stream, args);
}

void copy_blocks(Stream stream, const CopyBlocksArgs& args) {
  constexpr int kBytesPerSlice = 4 * kCacheThreads * sizeof(uint4);
  constexpr int kMaxSlices = 64;
  // The smallest blocks of an int8 cache are multiples of 4 bytes only.
  const auto is_wide = [](int num_bytes) { return num_bytes % sizeof(uint4) == 0; };
  const bool are_wide = std::all_of(args.block_bytes.begin(), args.block_bytes.end(), is_wide);
  const auto kernel = are_wide ? &copy_blocks_kernel<uint4> : &copy_blocks_kernel<uint32_t>;
  for (size_t first = 0; first < args.block_bytes.size(); first += kLayersPerCopy) {
    const int num_layers = std::min<size_t>(args.block_bytes.size() - first, kLayersPerCopy);
    CopyBlocksParams params{args.layers + first, args.pairs};
    std::copy_n(args.block_bytes.begin() + first, num_layers, params.block_bytes);
    const int largest = *std::max_element(params.block_bytes, params.block_bytes + num_layers);
    const dim3 grid(args.num_pairs, num_layers, std::min(ceil_div(largest, kBytesPerSlice), kMaxSlices));
    launch("copy_blocks", kernel, {grid, kCacheThreads}, stream, params);
  }
}

}  // namespace hf_paged::cuda
