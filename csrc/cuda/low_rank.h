// LoRA adapters, each token with its own. The rules of api.h hold here too.
#pragma once

#include <string>

#include "cuda/api.h"

namespace hf_paged::cuda {

// The same numbers are in hf_paged/ops/cuda/adapters.py.
constexpr int kMaxAdaptedLinears = 3, kMaxLowRankTerms = 48, kTileTokens = 8, kRankStep = 4;

// Tokens that have the same adapter, and so share the reading of its weights. The places that are left over hold -1.
struct TokenTile {
  int32_t choice, tokens[kTileTokens];
};

struct TileTokensArgs {
  const int32_t* choices;  // [num_tokens]. A token whose choice is out of range gets into no tile.
  int num_tokens, num_choices;
  TokenTile* tiles;
  int num_tiles;  // Enough for any choices.
};

// See `LowRank`. The tensors are contiguous, and `a` and `b` start on 16-byte boundaries.
struct LowRankTerm {
  const void *a, *b, *bias;  // The bias may be null.
  DType dtype;
  int rank;
  double scale;
};

struct AdaptedLinear {
  Rows output;
  int out_features;
  // For each choice, the bytes of its `LowRankTerm`s. They travel in the launches' arguments, where a graph keeps them.
  std::vector<std::string> terms;
};

struct AddAdaptersArgs {
  RowShape shape;  // Of `hidden`. Its width is a multiple of 8, and its rows start on 16-byte boundaries.
  Rows hidden;
  DType output_dtype;
  std::vector<AdaptedLinear> linears;
  const TokenTile* tiles;  // Or null, if all tokens have the first choice.
  int num_tiles;
  float* workspace;  // [num_tiles, linears.size(), max_rank, kTileTokens]
  int max_rank;      // Of one choice's terms together, each rounded up to `kRankStep`.
};

void tile_tokens(Stream stream, const TileTokensArgs& args);
void add_adapters(Stream stream, const AddAdaptersArgs& args);

}  // namespace hf_paged::cuda
