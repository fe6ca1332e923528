#include "cpu/kernels/experts.h"

#include "cpu/kernels/mlp.h"
#include "cpu/kernels/top_k.h"

namespace hf_paged::HF_PAGED_ISA {

void Experts::Limits::include(const Layer& layer) {
  if (!layer.router.top_k) return;
  num_experts = max(num_experts, layer.router.scores.out_features);
  top_k = max(top_k, layer.router.top_k);
  width = layer.mlp.up.in_features;
  inner_width = max(inner_width, layer.mlp.up.out_features);
  forms.include(layer.mlp.up);
  forms.include(layer.mlp.down);
}

Experts::Experts(Scratch& scratch, int64_t num_tokens, const Limits& limits, Dtype weight_dtype)
    : scores_(scratch, num_tokens, limits.num_experts),
      ids_(scratch, num_tokens, limits.top_k),
      weights_(scratch, num_tokens, limits.top_k),
      rows_(scratch, num_tokens, limits.top_k),
      tokens_(static_cast<int32_t*>(scratch.take(num_tokens * limits.top_k * sizeof(int32_t)))),
      starts_(static_cast<int32_t*>(scratch.take((limits.num_experts + 1) * sizeof(int32_t)))),
      groups_(scratch, limits.num_experts),
      inputs_(scratch, Groups::packed_rows(num_tokens * limits.top_k, limits.num_experts), limits.width, weight_dtype,
              limits.forms),
      inner_(scratch, inputs_.num_rows, limits.inner_width, weight_dtype, limits.forms),
      results_(scratch, num_tokens * limits.top_k, limits.width) {}

void Experts::run(Worker& worker, int num_threads, const Layer& layer, const PackedRows& packed,
                  const ScratchRows<float>& input, const MatmulSpace& space) const {
  const Router& router = layer.router;
  const Mlp& mlps = layer.mlp;
  const int64_t num_tokens = packed.num_rows, num_choices = num_tokens * router.top_k, width = mlps.up.in_features;
  const int64_t max_groups = min(num_choices, router.scores.out_features);
  const PackedRows inputs = inputs_.only(mlps.up), inner = inner_.only(mlps.down);
  multiply_all(worker, num_threads, packed, router.scores, as_rows(scores_), false, space);
  worker.for_each(num_tokens, [&](int64_t token) { route(token, router); });
  worker.for_each(1, [&](int64_t) { sort(num_tokens, router); });
  worker.for_each(num_choices, [&](int64_t row) {
    const Group& group = groups_.of_row(row);
    group.part_of(inputs, width).put(row - group.first_row, 0, input[tokens_[row]], width);
  });
  groups_.for_each_block(worker, num_threads, max_groups, inputs, mlps.up, true, [&](const Group& group, Block block) {
    const Mlp own{group.part_of(mlps.gate), group.part_of(mlps.up), {}, mlps.activation};
    expand(group.part_of(inputs, width), own, block, group.part_of(inner, mlps.up.out_features), space);
  });
  groups_.multiply_all(worker, num_threads, max_groups, inner, mlps.down, as_rows(results_), space);
  worker.for_each(num_tokens, [&](int64_t token) { mix(token, router.top_k, width, input[token]); });
}

void Experts::route(int64_t token, const Router& router) const {
  const float* scores = scores_[token];
  float* weights = weights_[token];
  choose(scores, router.scores.out_features, router.top_k, ids_[token]);
  for (int rank = 0; rank < router.top_k; ++rank) weights[rank] = scores[ids_[token][rank]];
  // Renormalizing comes to a softmax over the chosen scores alone.
  const float total = router.renormalize ? logsumexp(weights, router.top_k, weights[0])
                                         : logsumexp(scores, router.scores.out_features, weights[0]);
  for (int rank = 0; rank < router.top_k; ++rank) weights[rank] = __builtin_expf(weights[rank] - total);
}

// A counting sort. Each expert's entry first marks the end of its rows, and moves to their start as they are filled.
void Experts::sort(int64_t num_tokens, const Router& router) const {
  const int64_t num_experts = router.scores.out_features;
  __builtin_memset(starts_, 0, (num_experts + 1) * sizeof(int32_t));
  for (int64_t token = 0; token < num_tokens; ++token) {
    for (int rank = 0; rank < router.top_k; ++rank) ++starts_[ids_[token][rank]];
  }
  for (int64_t expert = 0; expert < num_experts; ++expert) starts_[expert + 1] += starts_[expert];
  for (int64_t token = num_tokens - 1; token >= 0; --token) {
    for (int rank = 0; rank < router.top_k; ++rank) {
      rows_[token][rank] = --starts_[ids_[token][rank]];
      tokens_[rows_[token][rank]] = token;
    }
  }
  groups_.assign(starts_, num_experts);
}

void Experts::mix(int64_t token, int top_k, int64_t width, float* output) const {
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats sum = {};
    for (int rank = 0; rank < top_k; ++rank) {
      sum = mul_add(load(results_[rows_[token][rank]] + i), splat(weights_[token][rank]), sum);
    }
    store(output + i, sum);
  }
}

}  // namespace hf_paged::HF_PAGED_ISA
