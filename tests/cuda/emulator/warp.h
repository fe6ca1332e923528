// The instructions that a whole warp executes together. Each struct is one lane's operands.
#pragma once

#include "machine.h"

namespace emulator {

struct Shuffle {
  uint64_t value;
  int source_lane;
  uint64_t result;
};

struct LoadMatrices {
  const void* row;
  uint32_t* registers;
};

struct MultiplyAdd {
  float* c;
  uint32_t a[4], b[2];
};

void shuffle(void* const (&lanes)[kLanes]);
void ldmatrix_x4(void* const (&lanes)[kLanes]);
void ldmatrix_x4_trans(void* const (&lanes)[kLanes]);
void mma_m16n8k8_f16(void* const (&lanes)[kLanes]);
void mma_m16n8k16_f16(void* const (&lanes)[kLanes]);
void mma_m16n8k16_bf16(void* const (&lanes)[kLanes]);

}  // namespace emulator
