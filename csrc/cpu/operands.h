// What the kernels are given. Plain data only: an inline function here would be compiled once for each instruction
// set, and the linker would keep any one of the copies.
#pragma once

#include <cstdint>

namespace hf_paged {

constexpr int kMaxHeadDim = 256;

enum class Dtype { float32, bfloat16, float16 };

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
};

// float32 [tokens, head_dim / 2]; null for no rotation.
struct Rope {
  const float* cos;
  const float* sin;
};

// One layer's [num_blocks, 2, num_kv_heads, block_size, head_dim].
struct Cache {
  void* data;
  Dtype dtype;
  int64_t num_blocks;
  int num_kv_heads, block_size, head_dim;
};

struct Layer {
  Norm attention_norm;
  Linear query, key, value, output;
  Norm mlp_norm;
  Linear gate, up, down;
  float scale;
  bool norm_first;
};

// Attention starts a fresh softmax at every multiple of this position and merges the results in order. It does so
// whether or not the segments run on different threads, so that the split cannot change a result.
constexpr int kSegmentTokens = 512;
constexpr int kMaxGroupQueries = 32;

struct Query {
  const int32_t* table;
  int64_t visible;  // It attends to positions below this.
  int64_t token, output_row;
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
};

// One forward pass through all layers.
struct Step {
  const Layer* layers;
  const Cache* caches;
  int64_t num_layers;
  Rows input, output;
  int64_t num_tokens;
  const int32_t* slots;
  Rope rope;
  const int32_t* rows;  // The tokens whose output is wanted, ascending.
  int64_t num_rows;
  AttentionPlan plan, last_plan;  // For all tokens, and for `rows`.
};

struct TopK {
  float* values;       // [rows, k]
  int64_t* token_ids;  // [rows, k]
  float* logsumexp;    // [rows]; may be null
  int64_t k;
};

}  // namespace hf_paged
