// A mixture of experts inside the layer stack: route, sort by expert, run the MLPs, and mix their results.
#pragma once

#include "cpu/kernels/grouped_matmul.h"

namespace hf_paged::HF_PAGED_ISA {

// Holds the working memory for all of a step's layers. A choice is one expert of one token.
class Experts {
 public:
  struct Limits {
    void include(const Layer&);

    int64_t num_experts = 0, top_k = 0, width = 0, inner_width = 0;
    Forms forms;
  };

  Experts(Scratch&, int64_t num_tokens, const Limits&, Dtype weight_dtype);

  // Loops of the team. `packed` holds the same rows as `input`. The last loop replaces those of `input` by the results.
  void run(Worker&, int num_threads, const Layer&, const PackedRows& packed, const ScratchRows<float>& input,
           const MatmulSpace&) const;

 private:
  void route(int64_t token, const Router&) const;
  void sort(int64_t num_tokens, const Router&) const;
  void mix(int64_t token, int top_k, int64_t width, float* output) const;

  ScratchRows<float> scores_;   // [token][expert]
  ScratchRows<int64_t> ids_;    // [token][rank]: the chosen experts.
  ScratchRows<float> weights_;  // [token][rank]
  ScratchRows<int32_t> rows_;   // [token][rank]: where each choice is in the sorted rows.
  int32_t *tokens_, *starts_;   // The token of each sorted row, and the first row of each expert.
  Groups groups_;
  PackedRows inputs_, inner_;
  ScratchRows<float> results_;
};

}  // namespace hf_paged::HF_PAGED_ISA
