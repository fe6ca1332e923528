// Runs an AttentionPlan on a team.
#pragma once

#include "cpu/kernels/attention_tiles.h"
#include "cpu/kernels/packed_rows.h"
#include "cpu/team.h"

namespace hf_paged::HF_PAGED_ISA {

struct AttentionCall {
  Heads query;
  const AttentionPlan& plan;
  const Cache& cache;
  float scale;
  // [rows, num_heads * head_dim], packed for the next matmul if `packed_output` is set.
  Rows output;
  const PackedRows* packed_output;
};

// Holds the working memory for any number of calls with one plan and one shape of cache.
class Attention {
 public:
  Attention(Resources, const AttentionPlan&, const Cache&, int num_heads);
  void run(Worker&, const AttentionCall&) const;

 private:
  int group_heads_;  // The query heads that share a key head.
  ScratchRows<AttentionRow> rows_;
  ScratchRows<float> staged_spans_;
  Softmax* partials_;
};

}  // namespace hf_paged::HF_PAGED_ISA
