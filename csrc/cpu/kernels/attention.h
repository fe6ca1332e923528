// Runs an AttentionPlan on a team.
#pragma once

#include "cpu/kernels/attention_tiles.h"
#include "cpu/kernels/packed_rows.h"
#include "cpu/team.h"

namespace hf_paged::HF_PAGED_ISA {

// The working memory that some calls need.
struct AttentionNeeds {
  void include(const AttentionPlan&, const Cache&, int num_heads);

  int64_t num_rows = 0, staged_floats = 0, num_partials = 0;
};

class Attention {
 public:
  Attention(Resources, const AttentionNeeds&);

  // The result is [rows, num_heads * value_dim]. It goes to `packed_output`, for the next matmul, unless that is null.
  void run(Worker&, const AttentionCall&, Rows output, const PackedRows* packed_output) const;

 private:
  ScratchRows<AttentionRow> rows_;
  ScratchRows<float> staged_spans_;
  Softmax* partials_;
};

}  // namespace hf_paged::HF_PAGED_ISA
