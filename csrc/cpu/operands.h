// What the kernels are given. Plain data only: an inline function here would be compiled once for each instruction
// set, and the linker would keep any one of the copies.
#pragma once

#include <cstdint>

namespace hf_paged {

constexpr int kMaxHeadDim = 576;

enum class Dtype { float32, bfloat16, float16 };
enum class Activation { silu, relu, gelu, gelu_tanh };
enum class NormKind { none, rms, layer };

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

// Quantized rows, and the groups that share a scale, are multiples of this many columns.
constexpr int kGroupColumns = 32;

// As in hf_paged/ops/quantized.py.
struct Quantization {
  int bits;  // 0 for weights that are floats
  bool is_signed;
  const void* scales;   // [out_features, num_groups]
  const int8_t* zeros;  // Laid out as the scales are; may be null.
  Dtype scale_dtype;
  int64_t num_groups, scale_stride, expert_scale_stride;
};

struct Linear {
  const void* weight;  // [out_features, in_features]; null where a layer has no such module
  const void* bias;    // may be null
  Dtype dtype;
  int64_t out_features, in_features;
  bool transposed;  // Whether the out dimension of `weight` is the dense one, and not the in dimension.
  int64_t stride;   // Of the other dimension.
  int64_t expert_stride, expert_bias_stride;  // From one expert to the next, where there are several.
  Quantization quantization;                  // With it, `weight` is bytes, and `dtype` that of the bias.
};

struct Norm {
  const void* weight;  // may be null
  const void* bias;    // may be null
  Dtype dtype;
  float eps;
  NormKind kind;
  float weight_offset;
};

// float32 [tokens, num_pairs]. Feature `i` of a head pairs with `i + num_pairs`.
struct Rope {
  const float* cos;
  const float* sin;
  int num_pairs;  // 0 for no rotation
};

constexpr int kScaleBytes = 4;  // Of one token and head in an int8 cache.

// One layer's [num_blocks, num_kv_heads, block_size, key_dim + value_dim], or kScaleBytes wider if it `is_int8`.
struct Cache {
  void* data;
  Dtype dtype;  // Of the heads that go in and come out.
  int64_t num_blocks;
  int num_kv_heads, block_size, key_dim, value_dim;
  bool is_int8;
};

// As in hf_paged/ops/operands.py. Zero or null turns a feature off.
struct AttentionParams {
  float scale;
  int64_t window, chunk;
  float soft_cap;
  const float* sinks;         // [num_heads]
  const float* alibi_slopes;  // [num_heads]
};

// The parts of a layer are those of hf_paged/ops/operands.py, which says what they mean.

struct Mlp {
  Linear gate, up, down;  // `gate` and `up` are laid out alike, and are quantized if `down` is.
  Activation activation;
};

struct Router {
  Linear scores;
  int top_k;  // 0 for a layer without experts
  bool renormalize;
};

constexpr int kMaxProjections = 3;

struct SelfAttention {
  Linear projections[kMaxProjections];  // The spare ones have no features.
  Linear output;
  AttentionParams params;
  bool interleaved;
  Norm query_norm, key_norm;
};

struct SublayerNorms {
  Norm before, after, after_sum;
};

struct Layer {
  SelfAttention attention;
  SublayerNorms attention_norms;
  Mlp mlp;
  Router router;
  SublayerNorms mlp_norms;
  float residual_scale;
  bool is_parallel;
};

// One LoRA's addition to a linear: `scale * (b(a(x)) + bias)`. The matrices are contiguous.
struct LowRank {
  const void* a;     // [rank, in_features]
  const void* b;     // [out_features, rank]
  const void* bias;  // may be null
  Dtype dtype;
  int64_t rank;
  float scale;
};

struct LowRanks {
  const LowRank *first, *end;
};

// A site is a linear of a layer that can have adapters. The attention's projections are the first.
constexpr int kOutputSite = kMaxProjections, kGateSite = 4, kUpSite = 5, kDownSite = 6, kNumSites = 7;
constexpr int kRankStep = 4;  // Ranks are computed this many at a time.
constexpr int kMaxBundleRows = 64;

// Some rows that have the same adapter.
struct AdapterBundle {
  const LowRanks* sites;  // [num_layers, kNumSites]
  const int32_t* rows;    // Ascending, and at least one.
  int64_t num_rows;
};

struct AdapterPlan {
  const AdapterBundle* bundles;
  int64_t num_bundles;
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

// What one layer gets for one step.
struct LayerStep {
  Cache cache;
  Rope rope;
  int num_heads;
  AttentionPlan plan;  // The last layer's is only for the wanted rows.
};

// One forward pass through all layers.
struct Step {
  const Layer* layers;
  const LayerStep* layer_steps;
  int64_t num_layers;
  Rows input, output;
  int64_t num_tokens;
  const int32_t* slots;
  const int32_t* rows;  // The tokens whose output is wanted, ascending. Not read if that is all of them.
  int64_t num_rows;
  AdapterPlan adapters, wanted_adapters;  // For all tokens, and for the wanted ones once the others are dropped.
  int64_t max_rank;                       // See `Adapter::max_rank`.
};

// The arguments of `Ops.gated_delta_rule`.
struct DeltaRule {
  Heads query, key, value, output;
  Rows log_decay, beta;  // float32
  float* states;         // [slots, num_heads, key_dim, value_dim]
  int num_key_heads, num_heads, key_dim, value_dim;
};

struct StateBatch {
  const int32_t* query_starts;
  const int32_t* slots;
  int64_t num_seqs;
};

struct TopK {
  float* values;       // [rows, k]
  int64_t* token_ids;  // [rows, k]
  float* logsumexp;    // [rows]; may be null
  int64_t k;
};

}  // namespace hf_paged
