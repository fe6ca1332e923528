// Which builds of the kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernel_table.h"

namespace hf_paged {

struct Build {
  std::string isa;
  const KernelTable* kernels;
};

// Best first.
std::vector<Build> supported_builds();

}  // namespace hf_paged
