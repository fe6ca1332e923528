// Chooses the attention kernels and their grids, from nothing that changes between the replays of a graph.
#include <algorithm>

#include "cuda/kernels/attention_general.cuh"
#include "cuda/kernels/attention_mma.cuh"
#include "cuda/launch.cuh"

namespace hf_paged::cuda {
namespace {

constexpr int kGeneralRows = 4;
constexpr int kBlocksPerSm = 8;  // Two to four times what fits at once, so that uneven contexts even out.
constexpr int kMaxSplits = 64;

struct Variant {
  void (*kernel)(AttentionParams) = nullptr;
  int warp_rows = 0, key_warps = 0;
  size_t tile_bytes = 0;

  int tile_rows() const { return warp_rows * kAttentionWarps / key_warps; }
};

template <typename T, typename Stored, int kKeyDim, int kValueDim = kKeyDim>
Variant mma_variant(int64_t num_rows) {
  constexpr size_t kTileBytes = sizeof(KvTiles<T, kKeyDim, kValueDim>);
  if (num_rows > kMmaRows) return {mma_attention_kernel<T, Stored, kKeyDim, kValueDim, 1>, kMmaRows, 1, kTileBytes};
  return {mma_attention_kernel<T, Stored, kKeyDim, kValueDim, kAttentionWarps>, kMmaRows, kAttentionWarps, kTileBytes};
}

// The warps that a sequence's `num_rows` rows leave idle divide the keys instead.
template <typename T, typename Stored>
Variant variant_for(int64_t num_rows, const Cache& cache, int compiled_arch) {
  if constexpr (!std::is_same_v<T, float>) {
    const bool is_aligned = std::is_same_v<Stored, T> || cache.block_bits > 0;
    if (is_aligned && (std::is_same_v<T, __half> || compiled_arch >= 80)) {
      const int head_dim = cache.key_dim == cache.value_dim ? cache.key_dim : 0;
      if (head_dim == 64) return mma_variant<T, Stored, 64>(num_rows);
      if (head_dim == 128) return mma_variant<T, Stored, 128>(num_rows);
      if constexpr (std::is_same_v<Stored, T>) {  // Each variant adds to the build, and these sizes are rare.
        if (head_dim == 80) return mma_variant<T, T, 80>(num_rows);
        if (head_dim == 96) return mma_variant<T, T, 96>(num_rows);
        if (cache.key_dim == 192 && cache.value_dim == 128) return mma_variant<T, T, 192, 128>(num_rows);
      }
    }
  }
  if (num_rows == 1) return {general_attention_kernel<T, Stored, 1>, 1, kAttentionWarps};
  const int row_warps = num_rows <= kGeneralRows ? 1 : num_rows <= 2 * kGeneralRows ? 2 : kAttentionWarps;
  return {general_attention_kernel<T, Stored, kGeneralRows>, kGeneralRows, kAttentionWarps / row_warps};
}

struct Pass {
  Variant variant;
  AttentionParams params;
  int num_tiles;
};

Pass plan_pass(int device, const AttentionArgs& args, bool decode) {
  const DeviceInfo info = device_info(device);
  const int group_size = args.query.num_heads / args.cache.num_kv_heads;
  const int64_t num_rows = static_cast<int64_t>(group_size) * (decode ? 1 : args.batch.max_query_len);
  const Variant variant = with_element_type(args.cache.dtype, [&](auto zero) {
    using T = decltype(zero);
    return (args.cache.is_int8 ? variant_for<T, int8_t> : variant_for<T, T>)(num_rows, args.cache, info.compiled_arch);
  });
  AttentionParams params{args, decode, group_size, variant.tile_rows(), variant.key_warps, 1};
  if (!decode) {
    const int64_t num_tiles = prefill_tiles_before(params, args.batch.num_seqs, args.batch.num_tokens);
    return {variant, params, static_cast<int>(num_tiles)};
  }
  const int num_tiles = args.batch.num_seqs * ceil_div(group_size, params.tile_rows);
  const int64_t most_keys = std::min(args.scoring.window, args.scoring.chunk);
  const int splits_to_fill = ceil_div(kBlocksPerSm * info.num_sms, num_tiles * args.cache.num_kv_heads);
  params.num_splits = std::min<int64_t>({splits_to_fill, ceil_div(most_keys, kMinSplitKeys), kMaxSplits});
  return {variant, params, num_tiles};
}

void run_pass(Stream stream, const Pass& pass) {
  const AttentionParams& params = pass.params;
  const dim3 grid(pass.num_tiles, params.cache.num_kv_heads, params.num_splits);
  const size_t state_bytes = warp_states_bytes(pass.variant.warp_rows, params.cache.value_dim);
  const size_t shared_bytes = std::max(state_bytes, pass.variant.tile_bytes);
  launch("attention", pass.variant.kernel, {grid, kAttentionThreads, shared_bytes, kStartsEarly}, stream, params);
  if (params.num_splits == 1) return;

  const int threads_per_seq = params.query.num_heads * params.cache.value_dim / kFeaturePack;
  const dim3 merge_grid(params.batch.num_seqs, ceil_div(threads_per_seq, kAttentionThreads));
  with_element_type(params.cache.dtype, [&](auto zero) {
    const LaunchShape shape{merge_grid, kAttentionThreads, 0, kStartsEarly};
    launch("attention's merge", &merge_splits_kernel<decltype(zero)>, shape, stream, params);
  });
}

bool may_have_decodes(const Batch& batch) {
  const bool all_longest = static_cast<int64_t>(batch.num_seqs) * batch.max_query_len == batch.num_tokens;
  return batch.num_seqs > 0 && (batch.max_query_len == 1 || !all_longest);
}

}  // namespace

int64_t attention_workspace_floats(int device, const Heads& query, const Cache& cache, const Batch& batch,
                                   const Scoring& scoring) {
  if (!may_have_decodes(batch)) return 0;
  const int num_splits = plan_pass(device, {query, cache, batch, scoring}, true).params.num_splits;
  if (num_splits == 1) return 0;
  return static_cast<int64_t>(batch.num_seqs) * query.num_heads * num_splits * state_floats(cache.value_dim);
}

void attention(Stream stream, const AttentionArgs& args) {
  if (args.batch.max_query_len > 1) run_pass(stream, plan_pass(stream.device, args, false));
  if (may_have_decodes(args.batch)) run_pass(stream, plan_pass(stream.device, args, true));
}

}  // namespace hf_paged::cuda
