#include "cpu/kernels/rounded_rows.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

constexpr int kVectors = kGroupColumns / kLanes;
typedef uint64_t Octets __attribute__((vector_size(16)));

// Swaps the bits in `mask` with those `distance` above them.
HF_PAGED_INLINE Octets swap_bits(Octets bits, uint64_t mask, int distance) {
  const Octets differing = (bits ^ bits >> distance) & mask;
  return bits ^ differing ^ differing << distance;
}

}  // namespace

void round_group(const float* values, int bits, RoundedGroup& group) {
  Floats parts[kVectors], largest = splat(kSmallestRange), sums = {};
  HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) {
    parts[v] = load(values + v * kLanes);
    largest = max(magnitude(parts[v]), largest);
  }
  // x86 without VNNI adds two neighbours' products in 16 bits. With codes up to 255, that holds if the neighbours add
  // up to 128 at most. All builds round alike, so that they are equally accurate.
  HF_PAGED_UNROLL for (int v = 0; bits == 8 && v < kVectors; v += 2) {
    largest = max(magnitude(add_neighbours(parts[v], parts[v + 1])), largest);
  }
  const float range = max_of(largest), factor = 127 / range;
  HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) {
    sums += round_to_bytes(parts[v] * factor, group.values + v * kLanes);
  }
  for (int i = 0; bits == 4 && i < kGroupColumns; i += sizeof(Octets)) {
    const Octets in_order = read<Octets>(group.values + i);
    write(group.values + i, swap_bits(swap_bits(in_order, 0x0000ff000000ff00, 8), 0x00000000ffff0000, 16));
  }
  const float sum = group.sum = sum_of(sums);
  // Bytes cannot hold a NaN, so the scale carries it.
  group.scale = sum == sum ? range * (1.f / 127) : sum;
  group.offset = sum == sum ? -int32_t(sum) * (1 << (bits - 1)) : 0;
}

}  // namespace hf_paged::HF_PAGED_ISA
