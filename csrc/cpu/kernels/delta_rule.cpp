// The gated delta rule. For each token, with a state S of [key_dim, value_dim]:
//
//   error  = beta * (value - decay * key . S)
//   S      = decay * S + outer(key, error)
//   output = query . S
//
// No column of S depends on another, so a narrow strip of it goes through many tokens while it stays in the first-level
// cache. One sweep over the strip does a token's update, its output, and the next token's `key . S`.
#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/rows.h"
#include "cpu/team.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

// The tokens whose queries and keys are prepared at a time.
constexpr int kChunkTokens = 32;
constexpr int kStripVectors = kRegisters == 32 ? 4 : 2, kStripColumns = kStripVectors * kLanes;

void scale_to_length(const void* source, Dtype dtype, int64_t width, float length, float* target) {
  widen(source, dtype, target, width);
  Floats squares = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats features = keep_first(load(target + i), width - i, 0);
    squares = mul_add(features, features, squares);
  }
  const float factor = length / __builtin_sqrtf(sum_of(squares) + 1e-6f);
  for (int64_t i = 0; i < width; i += kLanes) store(target + i, load(target + i) * factor);
}

// Some columns of a state.
struct Strip {
  float* data;
  int64_t stride;
};

// One head of up to kChunkTokens tokens.
struct Chunk {
  const DeltaRule& rule;
  int64_t first_token, num_tokens, head;
  const float *queries, *keys;  // Scaled, and `stride` apart.
  int64_t stride;

  float gate(Rows gates, int64_t token) const { return *static_cast<float*>(row_at(gates, first_token + token, head)); }
  void* features(Heads heads, int64_t token, int64_t column) const {
    return element_at(head_at(heads, first_token + token, head), heads.dtype, column);
  }

  // `state` has kStripColumns from `column` on, of which `count` are real. Between tokens it lives in `spare`.
  void advance(Strip state, Strip spare, int64_t column, int64_t count) const {
    const int key_dim = rule.key_dim;
    Floats recalled[kStripVectors] = {};
    for (int k = 0; k < key_dim; ++k) {
      const float* row = state.data + k * state.stride;
      HF_PAGED_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        recalled[v] = mul_add(load(row + v * kLanes), splat(keys[k]), recalled[v]);
      }
    }
    float buffer[kStripColumns] = {};
    for (int64_t token = 0; token < num_tokens; ++token) {
      const bool is_last = token + 1 == num_tokens;
      const Strip source = token ? spare : state, target = is_last ? state : spare;
      const float decay = __builtin_expf(gate(rule.log_decay, token)), beta = gate(rule.beta, token);
      const float *query = queries + token * stride, *key = keys + token * stride;
      const float* next_key = is_last ? key : key + stride;
      widen(features(rule.value, token, column), rule.value.dtype, buffer, count);
      Floats errors[kStripVectors], outputs[kStripVectors] = {};
      HF_PAGED_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        errors[v] = (load(buffer + v * kLanes) - recalled[v] * decay) * beta;
        recalled[v] = Floats{};
      }
      const float* from = source.data;
      float* to = target.data;
      for (int k = 0; k < key_dim; ++k, from += source.stride, to += target.stride) {
        const Floats key_k = splat(key[k]), query_k = splat(query[k]), next_key_k = splat(next_key[k]);
        HF_PAGED_UNROLL for (int v = 0; v < kStripVectors; ++v) {
          const Floats updated = mul_add(errors[v], key_k, load(from + v * kLanes) * decay);
          store(to + v * kLanes, updated);
          outputs[v] = mul_add(updated, query_k, outputs[v]);
          recalled[v] = mul_add(updated, next_key_k, recalled[v]);
        }
      }
      HF_PAGED_UNROLL for (int v = 0; v < kStripVectors; ++v) store(buffer + v * kLanes, outputs[v]);
      narrow(buffer, features(rule.output, token, column), rule.output.dtype, count);
    }
  }

  void advance_all_strips(float* state, float* spare) const {
    const int64_t key_dim = rule.key_dim, value_dim = rule.value_dim;
    const Strip dense{spare, kStripColumns};
    int64_t column = 0;
    for (; column + kStripColumns <= value_dim; column += kStripColumns) {
      advance({state + column, value_dim}, dense, column, kStripColumns);
    }
    const int64_t count = value_dim - column;
    if (!count) return;
    // The columns that are left over get padded to a whole strip.
    __builtin_memset(spare, 0, key_dim * kStripColumns * sizeof(float));
    for (int64_t k = 0; k < key_dim; ++k) convert(state + k * value_dim + column, spare + k * kStripColumns, count);
    advance(dense, dense, column, count);
    for (int64_t k = 0; k < key_dim; ++k) convert(spare + k * kStripColumns, state + k * value_dim + column, count);
  }
};

}  // namespace

void gated_delta_rule(Resources resources, const DeltaRule& rule, const StateBatch& batch) {
  const int64_t state_size = int64_t(rule.key_dim) * rule.value_dim;
  const int num_threads =
      threads_for(batch.query_starts[batch.num_seqs] * state_size * rule.num_heads, resources.num_threads);
  const ScratchRows<float> scaled(resources.scratch, num_threads * 2 * kChunkTokens, rule.key_dim);
  const ScratchRows<float> spares(resources.scratch, num_threads, int64_t(rule.key_dim) * kStripColumns);
  const float query_length = 1 / __builtin_sqrtf(rule.key_dim);
  run_team(num_threads, [&](Worker& worker) {
    float *queries = scaled[2 * worker.index * kChunkTokens], *keys = scaled[(2 * worker.index + 1) * kChunkTokens];
    worker.for_each(batch.num_seqs * rule.num_heads, [&](int64_t task) {
      const int64_t seq = task / rule.num_heads, head = task % rule.num_heads, end = batch.query_starts[seq + 1];
      const int64_t key_head = head / (rule.num_heads / rule.num_key_heads);
      float* state = rule.states + (int64_t(batch.slots[seq]) * rule.num_heads + head) * state_size;
      for (int64_t first = batch.query_starts[seq]; first < end; first += kChunkTokens) {
        const Chunk chunk{rule, first, min(kChunkTokens, end - first), head, queries, keys, scaled.stride};
        for (int64_t i = 0; i < chunk.num_tokens; ++i) {
          scale_to_length(head_at(rule.query, first + i, key_head), rule.query.dtype, rule.key_dim, query_length,
                          queries + i * scaled.stride);
          scale_to_length(head_at(rule.key, first + i, key_head), rule.key.dtype, rule.key_dim, 1,
                          keys + i * scaled.stride);
        }
        chunk.advance_all_strips(state, spares[worker.index]);
      }
    });
  });
}

}  // namespace hf_paged::HF_PAGED_ISA
