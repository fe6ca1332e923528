// LoRA adapters inside the layer stack. `shrink` takes each row to its own adapter's `scale * a(row)`, and `add_*` then
// adds `b` of that to the plain product.
//
// The general matmul would spend most of its time on `b` adding up lanes, since a row of `b` is only a rank long. It
// also cannot skip the rows of other adapters. As there, a row's result does not depend on its neighbours.
#pragma once

#include "cpu/kernels/matmul.h"

namespace hf_paged::HF_PAGED_ISA {

class LayerAdapters {
 public:
  // `shrunk` has a row for each token, of kMaxProjections times `max_rank`.
  LayerAdapters(AdapterPlan plan, int64_t layer, const ScratchRows<float>& shrunk, int64_t max_rank)
      : plan_(plan), layer_(layer), shrunk_(shrunk), max_rank_(max_rank) {}

  // Whether any row has an adapter at one of these sites.
  bool any(int first_site, int num_sites = 1) const;

  // A loop of the team, for consecutive sites whose input is the same.
  void shrink(Worker&, int num_threads, const PackedRows& input, int64_t width, int first_site, int num_sites,
              const MatmulSpace&) const;

  // A loop of the team, after `shrink`. The results of the sites' `linears` lie side by side in the float32 `output`.
  void add_all(Worker&, int first_site, int num_sites, const Linear* linears, Rows output) const;

  // A striped block's parts of `b` are too short and scattered to be fetched while they are read.
  void prefetch_block(int site, const Block&) const;

  // After `shrink`, for one block whose runs lie end to end in `sums`.
  void add_block(int site, int64_t out_features, const Block&, Sums) const;

 private:
  LowRanks terms(const AdapterBundle& bundle, int site) const { return bundle.sites[layer_ * kNumSites + site]; }
  // Sites that share an input are consecutive, so they get different columns.
  float* shrunk_for(int site) const { return shrunk_.data + site % kMaxProjections * max_rank_; }

  AdapterPlan plan_;
  int64_t layer_;
  ScratchRows<float> shrunk_;
  int64_t max_rank_;
};

}  // namespace hf_paged::HF_PAGED_ISA
