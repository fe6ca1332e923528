// The first half of an MLP, whose result goes straight into the packed input of the second.
#pragma once

#include "cpu/kernels/matmul.h"

namespace hf_paged::HF_PAGED_ISA {

// One block of `activation(gate(input)) * up(input)`, from a grid that is `for_packing`.
void expand(const PackedRows& input, const Mlp&, Block, const PackedRows& output, const MatmulSpace&);

// A loop of the team: all blocks.
void expand_all(Worker&, int num_threads, const PackedRows& input, const Mlp&, const PackedRows& output,
                const MatmulSpace&);

}  // namespace hf_paged::HF_PAGED_ISA
