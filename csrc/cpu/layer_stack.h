// A model's layers, with the working memory that their steps reuse.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "cpu/adapter_planner.h"
#include "cpu/batch.h"
#include "cpu/kernel_table.h"

namespace hf_paged {

class LayerStack {
 public:
  // The caller has checked that the layers' shapes agree with each other and with the caches that `run` will get.
  LayerStack(const KernelTable& kernels, std::vector<Layer> layers);

  // Each layer has a cache and a rope. Without `rows`, the output has all tokens. Token `i` has
  // `adapters[choices[i]]`, or without `choices` the first adapter, if there is one.
  void run(Rows input, const std::vector<Cache>& caches, const std::vector<Rope>& ropes, const Batch&,
           const std::optional<Indices>& rows, const std::vector<const Adapter*>& adapters, Indices choices,
           Rows output, int num_threads);

 private:
  const KernelTable& kernels_;
  const std::vector<Layer> layers_;
  std::mutex scratch_mutex_;
  Scratch scratch_{Scratch::Source::mapped};
};

}  // namespace hf_paged
