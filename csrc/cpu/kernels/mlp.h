// The first half of an MLP, whose result goes straight into the packed input of the second.
#pragma once

#include "cpu/kernels/low_rank.h"
#include "cpu/kernels/matmul.h"

namespace hf_paged::HF_PAGED_ISA {

// One block of `activation(gate(input)) * up(input)`, from a grid that is `for_packing`. Any adapters have
// been shrunk already.
void expand(const PackedRows& input, const Mlp&, Block, const PackedRows& output, const MatmulSpace&,
            const LayerAdapters* = nullptr);

// A loop of the team: all blocks.
void expand_all(Worker&, int num_threads, const PackedRows& input, const Mlp&, const PackedRows& output,
                const MatmulSpace&, const LayerAdapters* = nullptr);

}  // namespace hf_paged::HF_PAGED_ISA
