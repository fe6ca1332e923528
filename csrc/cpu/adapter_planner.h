// LoRA adapters as the layer stack takes them, and the sorting of a step's rows by adapter.
#pragma once

#include <vector>

#include "cpu/batch.h"

namespace hf_paged {

// What one adapter, or one set of active adapters, adds to the layers of a stack.
class Adapter {
 public:
  // kNumSites lists of terms for each layer. The caller has checked their shapes against the layers'.
  explicit Adapter(std::vector<std::vector<LowRank>> terms);
  Adapter(const Adapter&) = delete;

  const std::vector<LowRanks>& sites() const { return sites_; }
  // The most that the ranks of one site add up to, each rounded up to kRankStep.
  int64_t max_rank() const { return max_rank_; }

 private:
  const std::vector<std::vector<LowRank>> terms_;
  std::vector<LowRanks> sites_;
  int64_t max_rank_ = 0;
};

class AdapterPlanner {
 public:
  // Row `i` has `adapters[choices[i]]`. A null adapter adds nothing.
  AdapterPlanner(const std::vector<const Adapter*>& adapters, const Indices& choices);
  AdapterPlanner(const AdapterPlanner&) = delete;

  AdapterPlan plan() const { return {bundles_.data(), int64_t(bundles_.size())}; }

 private:
  std::vector<Indices> rows_;
  std::vector<AdapterBundle> bundles_;
};

}  // namespace hf_paged
