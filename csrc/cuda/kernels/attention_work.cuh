// Which rows and keys a thread block attends over, worked out on the device.
//
// A row is one query head of one token. The rows that share a key/value head are numbered token by token and cut into
// tiles, so that a whole query group meets each key at once. Grid: x is the tile, y the key/value head, z the split.
#pragma once

#include "cuda/kernels/layout.cuh"

namespace hf_paged::cuda {

constexpr int kAttentionWarps = 4;
constexpr int kAttentionThreads = kAttentionWarps * kWarpSize;
constexpr int kTileKeys = 64;
constexpr int kMinSplitKeys = 2 * kTileKeys;  // A shorter split costs more to start and merge than it saves.

struct AttentionParams : AttentionArgs {
  bool decode;  // The launch serves the sequences with one query; otherwise, all the rest.
  int group_size;
  int tile_rows;
  int key_warps;  // How many warps hold the same rows and divide the keys among them.
  int num_splits;
};

struct Work {
  const int32_t* table;
  int seq, group_size;
  int first_token, first_position;  // Of the sequence's first query: in the batch, and in its context.
  int first_row, num_rows;
  int key_begin, key_end;
  bool is_only_split;

  // These take a row of the tile. One past its end stands in for the last, and is computed but never stored.
  __device__ __forceinline__ int seq_row(int row) const { return first_row + min(row, num_rows - 1); }
  __device__ __forceinline__ int token(int row) const { return first_token + seq_row(row) / group_size; }
  __device__ __forceinline__ int head(int row) const { return blockIdx.y * group_size + seq_row(row) % group_size; }
  __device__ __forceinline__ int position(int row) const { return first_position + seq_row(row) / group_size; }
  __device__ __forceinline__ int visible_end(int row) const { return min(key_end, position(row) + 1); }
};

__device__ __forceinline__ int query_len(const Batch& batch, int seq) {
  return batch.query_starts[seq + 1] - batch.query_starts[seq];
}

// The earliest key that the query at `position` sees. A padding sequence's query is at -1.
__device__ __forceinline__ int first_visible(const Scoring& scoring, int position) {
  const int in_window = position + 1 - scoring.window, in_chunk = position - position % scoring.chunk;
  return max(0, max(in_window, in_chunk));
}

__device__ __forceinline__ int keys_per_split(int num_keys, int num_splits) {
  return max(+kMinSplitKeys, ceil_div(ceil_div(num_keys, num_splits), kTileKeys) * kTileKeys);
}

// One spare tile a sequence lets each start a tile of its own, with no prefix sum to compute.
__host__ __device__ inline int64_t prefill_tiles_before(const AttentionParams& params, int seq, int first_token) {
  return static_cast<int64_t>(first_token) * params.group_size / params.tile_rows + seq;
}

__device__ __forceinline__ void find_prefill_tile(const AttentionParams& params, int& seq, int& tile) {
  const auto tiles_before = [&](int s) { return prefill_tiles_before(params, s, params.batch.query_starts[s]); };
  const int index = gridDim.x - 1 - blockIdx.x;  // A prompt's last tile has the most keys, so it starts first.
  seq = 0;
  for (int end = params.batch.num_seqs; end - seq > 1;) {
    const int middle = (seq + end) / 2;
    if (tiles_before(middle) <= index) {
      seq = middle;
    } else {
      end = middle;
    }
  }
  tile = index - tiles_before(seq);
}

// False, for all its threads alike, if this thread block has nothing to do.
__device__ __forceinline__ bool find_work(const AttentionParams& params, Work& work) {
  follow_previous_kernel();
  const Batch& batch = params.batch;
  int tile;
  if (params.decode) {
    const int tiles_per_seq = ceil_div(params.group_size, params.tile_rows);
    work.seq = blockIdx.x / tiles_per_seq;
    tile = blockIdx.x % tiles_per_seq;
  } else {
    find_prefill_tile(params, work.seq, tile);
  }
  const int num_queries = query_len(batch, work.seq), context_len = batch.context_lens[work.seq];
  if ((num_queries == 1) != params.decode) return false;
  if (!params.decode && static_cast<int64_t>(num_queries) * context_len > params.max_pairs) return false;

  work.table = batch.block_tables + batch.table_starts[work.seq];
  work.group_size = params.group_size;
  work.first_token = batch.query_starts[work.seq];
  work.first_position = context_len - num_queries;
  work.first_row = tile * params.tile_rows;
  work.num_rows = min(params.tile_rows, num_queries * params.group_size - work.first_row);
  if (work.num_rows <= 0) return false;

  // No row sees further back than the first. The blocks before that may have been freed, and are never looked up.
  const int first_key = first_visible(params.scoring, work.position(0));
  const int split_keys = keys_per_split(context_len - first_key, params.num_splits);
  work.is_only_split = context_len - first_key <= split_keys;
  work.key_begin = first_key + blockIdx.z * split_keys;
  work.key_end = work.key_begin + split_keys;
  work.key_end = work.visible_end(work.num_rows - 1);
  return blockIdx.z == 0 || work.key_begin < work.key_end;  // The first split writes a padding sequence's zeros.
}

}  // namespace hf_paged::cuda
