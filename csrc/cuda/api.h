// What the bindings call. Every pointer is device memory, already checked by hf_paged/ops/cuda; strides count
// elements. No call waits for the device, copies or allocates, so that a CUDA graph can capture any of them.
#pragma once

#include <cstdint>
#include <vector>

namespace hf_paged::cuda {

enum class DType { kFloat32, kBFloat16, kFloat16 };  // In the order of `DTYPES`.

struct Stream {
  int device;
  void* handle;
};

// [num_tokens, num_heads, head_dim]. Each head is contiguous and, but for the delta rule's, starts on a 16-byte
// boundary.
struct Heads {
  const void* data;
  int num_heads;
  int64_t token_stride, head_stride;
};

// One layer's [num_blocks, num_kv_heads, block_size, key_dim + value_dim], a token's key before its value. The kernels
// read its address from device memory and never learn its length, so that a captured graph survives a new pool.
struct Cache {
  void* const* address;
  DType dtype;   // Of the queries, keys and values that go in and come out.
  bool is_int8;  // Then the last dimension also has room for two scales. See `CachedHead`.
  int num_kv_heads, block_bits, key_dim, value_dim;  // block_size is 1 << block_bits.
};

// See `AttentionBatch`. The longest context is absent on purpose: it changes between the replays of a graph.
struct Batch {
  const int32_t *slots, *query_starts, *context_lens, *table_starts, *block_tables;
  int num_tokens, num_seqs, max_query_len;
};

// An RMSNorm over each head, before the rotation. The weight starts on a 16-byte boundary, or is null for no norm.
struct HeadNorm {
  const void* weight;
  float weight_offset, eps;
};

struct WriteKvArgs {
  Heads query, key, value;
  Cache cache;
  Batch batch;
  const float *cos, *sin;  // [num_tokens, num_angles]. On 16-byte boundaries if `num_angles` is a multiple of 4.
  int num_angles;
  HeadNorm query_norm, key_norm;
  void* rotated_query;  // Contiguous, or null to leave the query alone.
};

// See `AttentionParams` in Python. Zero or null turns a part off, but no window or chunk is one of INT32_MAX positions.
struct Scoring {
  float scale;
  int window, chunk;
  float soft_cap;
  const float *sinks, *alibi_slopes;
};

struct AttentionArgs {
  Heads query;
  Cache cache;
  Batch batch;
  Scoring scoring;
  int64_t max_pairs;  // A prompt chunk whose queries times its context come to more is left out, output and all.
  void* output;       // Contiguous.
  float* workspace;   // As long as `attention_workspace_floats` says.
};

struct CopyBlocksArgs {
  void* const* layers;           // Null for a layer on another device.
  std::vector<int> block_bytes;  // For each layer.
  const int32_t* pairs;          // [num_pairs, 2]: source, target.
  int num_pairs;
};

// [num_rows, width]. Each row is contiguous.
struct Rows {
  const void* data;
  int64_t stride;
};

struct RowShape {
  DType dtype;
  int64_t num_rows;
  int width;
};

struct NormArgs {
  RowShape shape;
  Rows hidden, residual;      // With no residual, `total` is not written.
  const void *weight, *bias;  // Either may be null.
  float weight_offset, eps;
  bool centered;
  void *output, *total;  // Contiguous.
};

enum class Activation { kSilu, kRelu, kGelu, kGeluTanh };  // In the order of Python's `Activation`.

struct ActivateArgs {
  RowShape shape;
  Rows hidden, factor;  // The factor may be null.
  Activation activation;
  void* output;  // Contiguous.
};

constexpr int kMaxLinearParts = 3;

struct LinearPart {
  Rows weight;       // A row for each output.
  const void* bias;  // May be null.
  int out_features;  // 0 for a part that is not used.
};

// Up to 32 rows of float16, or from sm_80 of bfloat16.
// Their width is a multiple of 8, and they and the weights' rows start on 16-byte boundaries.
struct LinearArgs {
  RowShape shape;  // Of `hidden`.
  Rows hidden;
  LinearPart parts[kMaxLinearParts];  // Their results lie side by side.
  bool is_gated;                      // Then there is one result: the activation of the first, times the second.
  Activation activation;
  void* output;
  int64_t output_stride;
  bool is_output_float32;
};

// [num_experts, out_features, in_features]. One of the last two strides is 1.
struct ExpertWeights {
  const void* data;
  int num_experts, out_features;
  int64_t expert_stride, out_stride, in_stride;
};

struct GroupedLinearArgs {
  RowShape shape;  // Of `hidden`.
  Rows hidden;
  const int32_t* group_starts;  // [num_experts + 1]
  ExpertWeights weights;
  Rows bias;     // A row for each expert, or null.
  void* output;  // Contiguous.
};

// [num_experts, out_features, ...]. Each row is contiguous.
struct Table {
  const void* data;
  int64_t expert_stride, row_stride;
};

// See `QuantizedWeight`. A group is a multiple of 32 weights, and each row of codes starts on a 16-byte boundary.
struct QuantizedWeights {
  Table codes, scales, zeros;  // The zeros may be null.
  DType scale_dtype;
  int bits;
  bool is_signed;
  int out_features, in_features, group_size;
};

struct QuantizedLinearArgs {
  DType dtype;
  Rows hidden;  // Each row starts on a 16-byte boundary.
  int num_rows;
  const int32_t* group_starts;  // [num_experts + 1], or null if there are no experts.
  int num_experts;
  QuantizedWeights weights;
  Rows bias;     // A row for each expert, or null.
  void* output;  // Contiguous.
  bool is_output_float32;
};

struct DequantizeArgs {
  DType dtype;
  QuantizedWeights weights;  // Without experts.
  void* output;              // Contiguous.
};

// See `Ops.gated_delta_rule`. All but the three `Heads` are contiguous.
struct DeltaRuleArgs {
  DType dtype;
  Heads query, key, value;
  int key_dim, value_dim;  // Keys have at most 256 features.
  const float *log_decay, *beta;
  float* states;
  const int32_t *query_starts, *slots;
  int num_seqs;
  void* output;
};

struct DeviceInfo {
  int num_sms;
  // What the code that runs there was compiled for, as in 80 for sm_80. From PTX, it is older than the card.
  int compiled_arch;
};

// All of these throw std::runtime_error when CUDA reports a failure.
DeviceInfo device_info(int device);
void write_kv(Stream stream, const WriteKvArgs& args);
int64_t attention_workspace_floats(int device, const Heads& query, const Cache& cache, const Batch& batch,
                                   const Scoring& scoring);
void attention(Stream stream, const AttentionArgs& args);
void copy_blocks(Stream stream, const CopyBlocksArgs& args);
void norm(Stream stream, const NormArgs& args);
void activate(Stream stream, const ActivateArgs& args);
void linear(Stream stream, const LinearArgs& args);
void grouped_linear(Stream stream, const GroupedLinearArgs& args);
void quantized_linear(Stream stream, const QuantizedLinearArgs& args);
void dequantize(Stream stream, const DequantizeArgs& args);
void gated_delta_rule(Stream stream, const DeltaRuleArgs& args);

}  // namespace hf_paged::cuda
