// All the inline PTX, one instruction a function. The emulator replaces this file, so it must hold no other logic.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

// An instruction that the architecture lacks must not reach ptxas, even in a branch that is never taken.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define HF_PAGED_SM80_ASM(...) asm volatile(__VA_ARGS__)
#define HF_PAGED_HAS_SM80 true
#else
#define HF_PAGED_SM80_ASM(...) __trap()
#define HF_PAGED_HAS_SM80 false
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define HF_PAGED_FROM_SM90(...) asm volatile(__VA_ARGS__)
#else
#define HF_PAGED_FROM_SM90(...)
#endif

namespace hf_paged::cuda::ptx {

__device__ __forceinline__ bool has_sm80() { return HF_PAGED_HAS_SM80; }

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Four 8x8 matrices of 16-bit elements. Lane `8 * m + r` names row `r` of matrix `m`.
__device__ __forceinline__ void ldmatrix(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ __forceinline__ void ldmatrix_transposed(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ __forceinline__ void mma_m16n8k8_f16(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(b));
}

__device__ __forceinline__ void mma_m16n8k16_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  HF_PAGED_SM80_ASM(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(c[0]),
      "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma_m16n8k16_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  HF_PAGED_SM80_ASM(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(c[0]),
      "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Starts to fill 16 bytes of shared memory: the first `source_bytes` from global memory, the rest with zeros.
__device__ __forceinline__ void cp_async(void* target, const void* source, int source_bytes) {
  HF_PAGED_SM80_ASM("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(shared_address(target)),
                    "l"(__cvta_generic_to_global(source)), "r"(source_bytes) : "memory");
}

// Waits for this thread's own copies.
__device__ __forceinline__ void cp_async_wait_all() { HF_PAGED_SM80_ASM("cp.async.wait_all;" :: : "memory"); }

// For global memory that is read once, and so should not push anything out of the L1 cache.
__device__ __forceinline__ uint4 load_once(const void* source) {
  uint4 word;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "l"(__cvta_generic_to_global(source)));
  return word;
}

// Starts to bring a line into the L2 cache. Every write passes through there, so it is safe at any time.
__device__ __forceinline__ void prefetch(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(source)));
}

__device__ __forceinline__ void wait_for_previous_kernel() { HF_PAGED_FROM_SM90("griddepcontrol.wait;" :: : "memory"); }
__device__ __forceinline__ void let_next_kernel_start() { HF_PAGED_FROM_SM90("griddepcontrol.launch_dependents;"); }

}  // namespace hf_paged::cuda::ptx
