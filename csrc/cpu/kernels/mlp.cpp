#include "cpu/kernels/mlp.h"

#include "cpu/kernels/activations.h"
#include "cpu/kernels/entry_points.h"

namespace hf_paged::HF_PAGED_ISA {

void expand(const PackedRows& input, const Mlp& mlp, Block block, const PackedRows& output, const MatmulSpace& space,
            const LayerAdapters* adapters) {
  const Sums gate_sums = space.sums_for(block, 0), up_sums = space.sums_for(block, 1);
  const bool gated = mlp.gate.weight;
  const Activation activation = mlp.activation;
  const Upcoming upcoming = weights_at(gated ? mlp.gate : mlp.up, block.feature + block.run_length);
  if (adapters) adapters->prefetch_block(kGateSite, block);
  if (gated) multiply(input, mlp.gate, block, gate_sums, weights_at(mlp.up, block.feature), space);
  if (adapters) adapters->prefetch_block(kUpSite, block);
  multiply(input, mlp.up, block, up_sums, upcoming, space);
  if (adapters) {
    if (gated) adapters->add_block(kGateSite, mlp.gate.out_features, block, gate_sums);
    adapters->add_block(kUpSite, mlp.up.out_features, block, up_sums);
  }
  for (int64_t row = 0; row < block.num_rows; ++row) {
    const float* gates = gate_sums.data + row * gate_sums.stride;
    float* ups = up_sums.data + row * up_sums.stride;
    for (int64_t i = 0; i < block.num_runs * block.run_length; i += kLanes) {
      const Floats values = activated(load(gated ? gates + i : ups + i), activation);
      store(ups + i, gated ? values * load(ups + i) : values);
    }
  }
  for_each_run(block, up_sums, [&](int64_t row, int64_t feature, const float* values) {
    output.put(row, feature, values, block.run_length);
  });
}

void expand_all(Worker& worker, int num_threads, const PackedRows& input, const Mlp& mlp, const PackedRows& output,
                const MatmulSpace& space, const LayerAdapters* adapters) {
  const BlockGrid grid(input, mlp.up, num_threads, true);
  worker.for_each(grid.size(), [&](int64_t i) { expand(input, mlp, grid[i], output, space, adapters); });
}

void mlp(Resources resources, Rows input, int64_t num_rows, const Mlp& weights, Rows output) {
  const int64_t width = weights.up.in_features, inner_width = weights.up.out_features;
  const int num_threads = resources.num_threads = threads_for(num_rows * width * inner_width, resources.num_threads);
  const PackedRows packed(resources.scratch, num_rows, width, weights.up.dtype, weights.up);
  const PackedRows inner(resources.scratch, num_rows, inner_width, weights.up.dtype, weights.down);
  const MatmulSpaces spaces(resources, num_rows, max(width, inner_width));
  run_team(num_threads, [&](Worker& worker) {
    const MatmulSpace space = spaces[worker.index];
    pack_all(worker, input, width, packed, space);
    expand_all(worker, num_threads, packed, weights, inner, space);
    multiply_all(worker, num_threads, inner, weights.down, output, false, space);
  });
}

}  // namespace hf_paged::HF_PAGED_ISA
