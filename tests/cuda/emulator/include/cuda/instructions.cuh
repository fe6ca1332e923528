// Stands in for csrc/cuda/instructions.cuh, which it precedes on the include path.
#pragma once

#include <cuda_runtime.h>

namespace hf_paged::cuda::ptx {

using emulator::Site;

inline bool has_sm80() { return emulator::compiled_arch() >= 80; }

inline void require_sm80(Site site) {
  if (!has_sm80()) emulator::fault("an instruction that needs sm_80", site);
}

inline void load_matrices(emulator::WarpInstruction instruction, emulator::LoadMatrices operands, Site site) {
  emulator::require_shared(operands.row, sizeof(uint4), site);
  emulator::warp_collective(instruction, &operands, site);
}

inline void ldmatrix(uint32_t (&out)[4], const void* row, Site site = {}) {
  load_matrices(emulator::ldmatrix_x4, {row, out}, site);
}

inline void ldmatrix_transposed(uint32_t (&out)[4], const void* row, Site site = {}) {
  load_matrices(emulator::ldmatrix_x4_trans, {row, out}, site);
}

inline void mma(emulator::WarpInstruction instruction, emulator::MultiplyAdd operands, Site site) {
  emulator::warp_collective(instruction, &operands, site);
}

inline void mma_m16n8k8_f16(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b, Site site = {}) {
  mma(emulator::mma_m16n8k8_f16, {c, {a0, a1}, {b}}, site);
}

inline void mma_m16n8k16_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site = {}) {
  require_sm80(site);
  mma(emulator::mma_m16n8k16_f16, {c, {a[0], a[1], a[2], a[3]}, {b0, b1}}, site);
}

inline void mma_m16n8k16_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site = {}) {
  require_sm80(site);
  mma(emulator::mma_m16n8k16_bf16, {c, {a[0], a[1], a[2], a[3]}, {b0, b1}}, site);
}

inline void cp_async(void* target, const void* source, int source_bytes, Site site = {}) {
  require_sm80(site);
  emulator::require_shared(target, sizeof(uint4), site);
  if (reinterpret_cast<uintptr_t>(source) % sizeof(uint4)) emulator::fault("misaligned address", site);
  emulator::start_copy(target, source, source_bytes);
}

inline void cp_async_wait_all(Site site = {}) {
  require_sm80(site);
  emulator::finish_copies();
}

inline uint4 load_once(const void* source) { return *static_cast<const uint4*>(source); }

// Kernels run one after another here, and there are no caches.
inline void prefetch(const void*) {}
inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}

}  // namespace hf_paged::cuda::ptx
