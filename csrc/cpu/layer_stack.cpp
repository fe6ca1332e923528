#include "cpu/layer_stack.h"

#include "cpu/attention_planner.h"
#include "cpu/require.h"
#include "cpu/team.h"

namespace hf_paged {

LayerStack::LayerStack(const KernelTable& kernels, std::vector<Layer> layers)
    : kernels_(kernels), layers_(std::move(layers)) {}

void LayerStack::run(Rows input, const std::vector<Cache>& caches, const Batch& batch, Rope rope, const Indices& rows,
                     Rows output, int num_threads) {
  require(caches.size() == layers_.size(), "the cache has ", caches.size(), " layers, not ", layers_.size());
  for (const Cache& cache : caches) batch.check_fits(cache);
  const Linear& widest = layers_[0].up;
  num_threads = threads_for(batch.num_tokens() * widest.out_features * widest.in_features, num_threads);
  const AttentionPlanner all(batch.queries(), caches[0].num_kv_heads, num_threads);
  const AttentionPlanner last(batch.queries_at(rows), caches[0].num_kv_heads, num_threads);
  if (!batch.num_tokens()) return;

  const std::lock_guard<std::mutex> lock(scratch_mutex_);
  scratch_.rewind();
  kernels_.run_layers({scratch_, num_threads},
                      {layers_.data(), caches.data(), int64_t(layers_.size()), input, output, batch.num_tokens(),
                       batch.slots(), rope, rows.data(), int64_t(rows.size()), all.plan(), last.plan()});
}

}  // namespace hf_paged
