// The functions of this build's KernelTable.
#pragma once

#include "cpu/kernel_table.h"

namespace hf_paged::HF_PAGED_ISA {

void write_kv(Resources, Heads query, Heads key, Heads value, Heads rotated_query, int64_t num_tokens, int num_heads,
              const int32_t* slots, Rope, const Cache&);
void attention(Resources, Heads query, int num_heads, const AttentionPlan&, const Cache&, float scale, Rows output);
void norm(Resources, Rows input, Rows residual, int64_t num_rows, int64_t width, const Norm&, Rows output, Rows total);
void silu_mul(Resources, Rows gate, Rows up, int64_t num_rows, int64_t width, Rows output);
void linear(Resources, Rows input, int64_t num_rows, const Linear&, Rows output);
void top_k(Resources, Rows logits, int64_t num_rows, int64_t width, const TopK&);
void run_layers(Resources, const Step&);

}  // namespace hf_paged::HF_PAGED_ISA
