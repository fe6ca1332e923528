// The layouts follow the PTX manual: "Matrix Fragments for mma.m16n8k8", "... for mma.m16n8k16 with floating point
// type" and "ldmatrix". As there, `group` is groupID, `thread` is threadID_in_group, and `i` counts a lane's elements
// from the low half of its first register.
#include "warp.h"

#include <cstring>

#include "cuda_bf16.h"
#include "cuda_fp16.h"

namespace emulator {
namespace {

int64_t num_mma_instructions = 0;

template <typename Operands>
Operands& of(void* lane) {
  return *static_cast<Operands*>(lane);
}

uint16_t element(const uint32_t* registers, int i) { return registers[i / 2] >> (i % 2 * 16); }
float from_f16(uint16_t bits) { return __half2float({bits}); }
float from_bf16(uint16_t bits) { return __bfloat162float({bits}); }

void load_matrices(void* const (&lanes)[kLanes], bool transposed) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint16_t rows[8][8];
    for (int row = 0; row < 8; ++row) std::memcpy(rows[row], of<LoadMatrices>(lanes[8 * matrix + row]).row, 16);
    for (int lane = 0; lane < kLanes; ++lane) {
      const int group = lane >> 2, thread = lane % 4;
      const auto at = [&](int i) -> uint32_t {
        return transposed ? rows[thread * 2 + i][group] : rows[group][thread * 2 + i];
      };
      of<LoadMatrices>(lanes[lane]).registers[matrix] = at(0) | at(1) << 16;
    }
  }
}

// The k8 layout is the first half of the k16 one.
template <int kDepth, float (*kWiden)(uint16_t)>
void multiply_add(void* const (&lanes)[kLanes]) {
  ++num_mma_instructions;
  float a[16][kDepth], b[kDepth][8], product[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane >> 2, thread = lane % 4;
    const auto& operands = of<MultiplyAdd>(lanes[lane]);
    for (int i = 0; i < kDepth / 2; ++i) {
      const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      a[row][thread * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = kWiden(element(operands.a, i));
    }
    for (int i = 0; i < kDepth / 4; ++i) {
      b[thread * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = kWiden(element(operands.b, i));
    }
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < kDepth; ++k) {
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane >> 2, thread = lane % 4;
    float* c = of<MultiplyAdd>(lanes[lane]).c;
    for (int i = 0; i < 4; ++i) c[i] += product[i < 2 ? group : group + 8][thread * 2 + (i & 1)];
  }
}

}  // namespace

void shuffle(void* const (&lanes)[kLanes]) {
  for (int lane = 0; lane < kLanes; ++lane) {
    auto& operands = of<Shuffle>(lanes[lane]);
    operands.result = of<Shuffle>(lanes[operands.source_lane]).value;
  }
}

void ldmatrix_x4(void* const (&lanes)[kLanes]) { load_matrices(lanes, false); }
void ldmatrix_x4_trans(void* const (&lanes)[kLanes]) { load_matrices(lanes, true); }
void mma_m16n8k8_f16(void* const (&lanes)[kLanes]) { multiply_add<8, from_f16>(lanes); }
void mma_m16n8k16_f16(void* const (&lanes)[kLanes]) { multiply_add<16, from_f16>(lanes); }
void mma_m16n8k16_bf16(void* const (&lanes)[kLanes]) { multiply_add<16, from_bf16>(lanes); }

extern "C" [[gnu::visibility("default")]] int64_t count_mma_instructions() { return num_mma_instructions; }

}  // namespace emulator
