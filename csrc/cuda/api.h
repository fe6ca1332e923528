// What the bindings call. Every pointer is device memory, already checked by hf_paged/ops/cuda.py; strides count
// elements. No call waits for the device, copies or allocates, so that a CUDA graph can capture any of them.
#pragma once

#include <cstdint>

namespace hf_paged::cuda {

enum class DType { kFloat32, kBFloat16, kFloat16 };  // In the order of `DTYPES`.

struct Stream {
  int device;
  void* handle;
};

// [num_tokens, num_heads, head_dim]. Each head is contiguous and starts on a 16-byte boundary.
struct Heads {
  const void* data;
  int num_heads;
  int64_t token_stride, head_stride;
};

// One layer's [num_blocks, 2, num_kv_heads, block_size, head_dim]; each tile is row-major. The kernels read its
// address from device memory and never learn its length, so that a captured graph survives a new pool.
struct Cache {
  void* const* address;
  DType dtype;
  int num_kv_heads, block_bits, head_dim;  // block_size is 1 << block_bits.
};

// See `AttentionBatch`. The longest context is absent on purpose: it changes between the replays of a graph.
struct Batch {
  const int32_t *slots, *query_starts, *context_lens, *table_starts, *block_tables;
  int num_tokens, num_seqs, max_query_len;
};

struct WriteKvArgs {
  Heads query, key, value;
  Cache cache;
  Batch batch;
  const float *cos, *sin;  // [num_tokens, head_dim / 2]; null for no rotation, and then the query is left alone.
  void* rotated_query;     // Contiguous.
};

struct AttentionArgs {
  Heads query;
  Cache cache;
  Batch batch;
  float scale;
  void* output;      // Contiguous.
  float* workspace;  // As long as `attention_workspace_floats` says.
};

struct CopyBlocksArgs {
  void* const* layers;  // Null for a layer on another device.
  int num_layers;
  const int32_t* pairs;  // [num_pairs, 2]: source, target.
  int num_pairs;
  int64_t block_bytes;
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
  float eps;
  bool centered;
  void *output, *total;  // Contiguous.
};

struct SiluMulArgs {
  RowShape shape;
  Rows gate, up;
  void* output;  // Contiguous.
};

struct DeviceInfo {
  int num_sms;
  // What the code that runs there was compiled for, as in 80 for sm_80. From PTX, it is older than the card.
  int compiled_arch;
};

// All of these throw std::runtime_error when CUDA reports a failure.
DeviceInfo device_info(int device);
void write_kv(Stream stream, const WriteKvArgs& args);
int64_t attention_workspace_floats(int device, const Heads& query, const Cache& cache, const Batch& batch);
void attention(Stream stream, const AttentionArgs& args);
void copy_blocks(Stream stream, const CopyBlocksArgs& args);
void norm(Stream stream, const NormArgs& args);
void silu_mul(Stream stream, const SiluMulArgs& args);

}  // namespace hf_paged::cuda
