#include "cpu/layer_stack.h"

#include <algorithm>

#include "cpu/require.h"
#include "cpu/team.h"

namespace hf_paged {

LayerStack::LayerStack(const KernelTable& kernels, std::vector<Layer> layers)
    : kernels_(kernels), layers_(std::move(layers)) {}

void LayerStack::run(Rows input, const std::vector<Cache>& caches, const std::vector<Rope>& ropes, const Batch& batch,
                     const std::optional<Indices>& rows, const std::vector<const Adapter*>& adapters, Indices choices,
                     Rows output, int num_threads) {
  require(ropes.size() == layers_.size(), "there are ", ropes.size(), " ropes for ", layers_.size(), " layers");
  const Linear& up = layers_[0].mlp.up;
  const int64_t mlp_rows = batch.num_tokens() * std::max(1, layers_[0].router.top_k);
  num_threads = threads_for(mlp_rows * up.out_features * up.in_features, num_threads);

  std::vector<LayerStep> steps;
  std::optional<AttentionPlanner> last_planner;
  for (size_t i = 0; i < layers_.size(); ++i) {
    const SelfAttention& attention = layers_[i].attention;
    const Cache& cache = caches.at(i);
    batch.check_fits(cache);
    if (rows && i + 1 == layers_.size()) {
      last_planner.emplace(batch.queries_at(*rows, attention.params), cache.num_kv_heads, num_threads);
    }
    steps.push_back(
        {cache, ropes[i], int(attention.output.in_features / cache.value_dim),
         last_planner ? last_planner->plan() : batch.plan(attention.params, cache.num_kv_heads, num_threads)});
  }
  if (!batch.num_tokens()) return;

  int64_t max_rank = 0;
  for (const Adapter* adapter : adapters) {
    require(!adapter || adapter->sites().size() == layers_.size() * kNumSites, "an adapter is for another stack");
    if (adapter) max_rank = std::max(max_rank, adapter->max_rank());
  }
  Indices wanted_choices;
  if (!adapters.empty()) {
    if (choices.empty()) choices.resize(batch.num_tokens());
    require(int64_t(choices.size()) == batch.num_tokens(), "there are ", choices.size(), " choices of adapter for ",
            batch.num_tokens(), " tokens");
    for (size_t i = 0; rows && i < rows->size(); ++i) wanted_choices.push_back(choices[(*rows)[i]]);
  }
  const AdapterPlanner all(adapters, choices), wanted(adapters, wanted_choices);

  const std::lock_guard<std::mutex> lock(scratch_mutex_);
  scratch_.rewind();
  kernels_.run_layers({scratch_, num_threads},
                      {layers_.data(), steps.data(), int64_t(layers_.size()), input, output, batch.num_tokens(),
                       batch.slots(), rows ? rows->data() : nullptr, rows ? int64_t(rows->size()) : batch.num_tokens(),
                       all.plan(), wanted.plan(), max_rank});
}

}  // namespace hf_paged
