#include "cpu/kernels/entry_points.h"

namespace hf_paged::HF_PAGED_ISA {

extern const KernelTable kernel_table = {write_kv, attention, norm, silu_mul, linear, top_k, run_layers};

}  // namespace hf_paged::HF_PAGED_ISA
