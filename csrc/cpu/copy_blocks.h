#pragma once

#include <vector>

#include "cpu/operands.h"

namespace hf_paged {

// `pairs` holds sources and targets in turn. Throws before any copy if one is outside a layer, or if their order
// would matter.
void copy_blocks(const std::vector<Cache>& layers, const std::vector<int32_t>& pairs, int num_threads);

}  // namespace hf_paged
