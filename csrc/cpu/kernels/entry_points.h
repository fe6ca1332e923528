// The functions of this build's KernelTable.
#pragma once

#include "cpu/kernel_table.h"

namespace hf_paged::HF_PAGED_ISA {

void write_kv(Resources, Heads query, Heads key, Heads value, Heads rotated_query, int64_t num_tokens, int num_heads,
              const int32_t* slots, Rope, const Cache&);
void read_kv(Resources, const Cache&, const int64_t* slots, int64_t num_slots, Heads key, Heads value);
void attention(Resources, const AttentionCall&, Rows output);
void norm(Resources, Rows input, Rows residual, int64_t num_rows, int64_t width, const Norm&, Rows output, Rows total);
void activate(Resources, Rows input, Activation, Rows factor, int64_t num_rows, int64_t width, Rows output);
void linear(Resources, Rows input, int64_t num_rows, const Linear&, Rows output);
void top_k(Resources, Rows logits, int64_t num_rows, int64_t width, const TopK&);
void grouped_linear(Resources, Rows input, const int32_t* group_starts, int64_t num_experts, const Linear&,
                    Rows output);
void mlp(Resources, Rows input, int64_t num_rows, const Mlp&, Rows output);
void gated_delta_rule(Resources, const DeltaRule&, const StateBatch&);
void run_layers(Resources, const Step&);

}  // namespace hf_paged::HF_PAGED_ISA
