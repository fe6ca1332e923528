// A counting sort of a step's tokens by their adapters. Which tokens share a tile changes none of their results.
#pragma once

#include "cuda/kernels/elements.cuh"
#include "cuda/low_rank.h"

namespace hf_paged::cuda {

constexpr int kTilingThreads = 256;

// Grid: one thread block, with a counter in shared memory for each choice.
__global__ void __launch_bounds__(kTilingThreads) tile_tokens_kernel(TileTokensArgs args) {
  int* counters = shared_memory<int>();
  const auto each_token = [&](auto visit) {
    for (int token = threadIdx.x; token < args.num_tokens; token += blockDim.x) {
      const int choice = args.choices[token];
      if (0 <= choice && choice < args.num_choices) visit(token, choice, atomicAdd(counters + choice, 1));
    }
  };
  for (int choice = threadIdx.x; choice < args.num_choices; choice += blockDim.x) counters[choice] = 0;
  const int num_words = args.num_tiles * (sizeof(TokenTile) / sizeof(int32_t));
  for (int i = threadIdx.x; i < num_words; i += blockDim.x) reinterpret_cast<int32_t*>(args.tiles)[i] = -1;
  __syncthreads();
  each_token([](int, int, int) {});
  __syncthreads();  // The tokens are counted.
  if (threadIdx.x == 0) {
    for (int choice = 0, start = 0; choice < args.num_choices; ++choice) {
      const int count = counters[choice];
      counters[choice] = start;
      start += ceil_div(count, kTileTokens) * kTileTokens;
    }
  }
  __syncthreads();  // Each counter holds its choice's first place.
  each_token([&](int token, int choice, int place) {
    TokenTile& tile = args.tiles[place / kTileTokens];
    tile.tokens[place % kTileTokens] = token;
    if (place % kTileTokens == 0) tile.choice = choice;
  });
}

}  // namespace hf_paged::cuda
