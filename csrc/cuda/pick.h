// From logits to tokens. The rules of api.h hold here too.
#pragma once

#include "cuda/api.h"

namespace hf_paged::cuda {

enum class PickMode : int32_t { kBest, kBestWithLogprob, kDraw };

// What one row asks for. See `TokenQuery`, and the same layout in hf_paged/ops/cuda/pick_table.py.
struct PickRow {
  PickMode mode;
  int32_t top_k;
  double uniform, temperature, top_p, min_p;
  double repetition_penalty, frequency_penalty, presence_penalty;
  // A start counts words from the end of the last row. A newest row or a mask's start of -1 stands for none. The
  // counted ids are followed by their counts.
  int32_t newest_row, penalized_start, num_penalized, counted_start, num_counted, banned_start, num_banned, mask_start;
};

struct Pick {
  int32_t token_id;  // Always in the vocabulary.
  float score;       // Its log-probability, or for `kBest` its logit. NaN if the row has no distribution.
};

struct PickArgs {
  float* logits;  // [num_rows, vocab_size]. Penalties, bans and masks are written into them.
  int num_rows, vocab_size;
  const PickRow* rows;  // Their lists and masks follow them.
  Rows newest;          // Of one int32 each, or null.
  Pick* picks;
};

void pick(Stream stream, const PickArgs& args);

}  // namespace hf_paged::cuda
