// What the kernels are given. Plain data only: an inline function here would be compiled once for each instruction
// set, and the linker would keep any one of the copies.
#pragma once

#include <cstdint>

namespace hf_paged {

constexpr int kMaxHeadDim = 576;

enum class Dtype { float32, bfloat16, float16 };
enum class Activation { silu, relu, gelu, gelu_tanh };

// A matrix whose rows are dense. `stride` counts elements.
struct Rows {
  void* data;
  Dtype dtype;
  int64_t stride;
};

// [tokens, heads, head_dim], with each head dense.
struct Heads {
  void* data;
  Dtype dtype;
  int64_t token_stride, head_stride;
};

struct Linear {
  const void* weight;  // [out_features, in_features]; null where a layer has no such module
  const void* bias;    // may be null
  Dtype dtype;
  int64_t out_features, in_features;
};

struct Norm {
  const void* weight;  // may be null
  const void* bias;    // may be null
  Dtype dtype;
  float eps;
  bool centered;
  float weight_offset;
};

// float32 [tokens, num_pairs]. Feature `i` of a head pairs with `i + num_pairs`.
struct Rope {
  const float* cos;
  const float* sin;
  int num_pairs;  // 0 for no rotation
};

// One layer's [num_blocks, num_kv_heads, block_size, key_dim + value_dim].
struct Cache {
  void* data;
  Dtype dtype;
  int64_t num_blocks;
  int num_kv_heads, block_size, key_dim, value_dim;
};

// As in hf_paged/ops/operands.py. Zero or null turns a feature off.
struct AttentionParams {
  float scale;
  int64_t window, chunk;
  float soft_cap;
  const float* sinks;         // [num_heads]
  const float* alibi_slopes;  // [num_heads]
};

// Attention starts a fresh softmax at every multiple of this position and merges the results in order. It does so
// whether or not the segments run on different threads, so that the split cannot change a result.
constexpr int kSegmentTokens = 512;
constexpr int kMaxGroupQueries = 32;

struct Query {
  const int32_t* table;
  int64_t begin, end;  // The positions that it sees. Its own is the last.
  int64_t token, output_row;
  int32_t first_block;  // The first that any query of its sequence reads.
};

// Queries that read some of the same blocks, for one key head.
struct AttentionTask {
  const Query* queries;
  int num_queries, kv_head;
  int64_t begin, end;  // Positions.
  int64_t partial;     // Where one segment's unmerged results go, counted in queries; -1 for a whole context.
};

struct AttentionPlan {
  const AttentionTask* tasks;
  int64_t num_tasks;
  const AttentionTask* merges;  // One for each split context, whose segments' results lie end to end from `partial`.
  int64_t num_merges, num_partials;
  int max_group_queries;
  int64_t work;  // The positions seen, summed over queries and key heads.
};

struct TopK {
  float* values;       // [rows, k]
  int64_t* token_ids;  // [rows, k]
  float* logsumexp;    // [rows]; may be null
  int64_t k;
};

}  // namespace hf_paged
