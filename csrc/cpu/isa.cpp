#include "cpu/isa.h"

// An emulated build holds no instruction that the processor lacks.
#ifdef HF_PAGED_EMULATED
#define CPU_HAS(feature) true
#else
#define CPU_HAS(feature) __builtin_cpu_supports(feature)
#endif
// Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
#define CPU_HAS_AVX2 (CPU_HAS("avx2") && CPU_HAS("fma"))
#define CPU_HAS_AVX512 \
  (CPU_HAS_AVX2 && CPU_HAS("avx512f") && CPU_HAS("avx512bw") && CPU_HAS("avx512dq") && CPU_HAS("avx512vl"))

namespace hf_paged {

// clang-format off
namespace avx512bf16 { extern const KernelTable kernel_table; }
namespace avx512 { extern const KernelTable kernel_table; }
namespace avx2 { extern const KernelTable kernel_table; }
namespace portable { extern const KernelTable kernel_table; }
// clang-format on

std::vector<Build> supported_builds() {
  std::vector<Build> builds;
#ifdef HF_PAGED_HAS_AVX512BF16
  if (CPU_HAS_AVX512 && CPU_HAS("avx512bf16")) builds.push_back({"avx512bf16", &avx512bf16::kernel_table});
#endif
#ifdef HF_PAGED_HAS_AVX512
  if (CPU_HAS_AVX512) builds.push_back({"avx512", &avx512::kernel_table});
#endif
#ifdef HF_PAGED_HAS_AVX2
  if (CPU_HAS_AVX2) builds.push_back({"avx2", &avx2::kernel_table});
#endif
#ifdef HF_PAGED_HAS_PORTABLE
  builds.push_back({"portable", &portable::kernel_table});
#endif
  return builds;
}

}  // namespace hf_paged
