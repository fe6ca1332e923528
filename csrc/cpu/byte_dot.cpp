#include "cpu/byte_dot.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace hf_paged {

bool has_byte_dot(int lanes) {
#if defined(HF_PAGED_EMULATED) || (defined(__aarch64__) && defined(__APPLE__))
  return true;
#elif defined(__x86_64__)
  // Older compilers cannot ask about AVX-VNNI.
  static const bool has_avx_vnni = [] {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
  }();
  return lanes == 16 ? __builtin_cpu_supports("avx512vnni") : has_avx_vnni;
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

}  // namespace hf_paged
