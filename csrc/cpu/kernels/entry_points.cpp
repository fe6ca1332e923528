#include "cpu/kernels/entry_points.h"

namespace hf_paged::HF_PAGED_ISA {

extern const KernelTable kernel_table = {write_kv,       read_kv, attention,        norm,      activate, linear, top_k,
                                         grouped_linear, mlp,     gated_delta_rule, run_layers};

}  // namespace hf_paged::HF_PAGED_ISA
