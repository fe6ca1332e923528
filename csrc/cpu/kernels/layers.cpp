// All the layers of a step in one parallel region. The residual stream stays in float32 from the first to the last.
#include "cpu/kernels/attention.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/matmul.h"
#include "cpu/kernels/rowwise.h"
#include "cpu/kernels/write_kv.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

// What the threads share. Every layer has the shape of the first.
struct Activations {
  Activations(Resources resources, const Step& step, const Layer& layer)
      : width(layer.query.in_features),
        num_heads(layer.query.out_features / step.caches[0].head_dim),
        residual(resources.scratch, step.num_tokens, width),
        wanted_residual(resources.scratch, step.num_rows, width),
        heads(resources.scratch, step.num_tokens, layer.query.out_features + 2 * layer.key.out_features),
        normed(resources.scratch, step.num_tokens, width, layer.query.dtype),
        attended(resources.scratch, step.num_tokens, layer.output.in_features, layer.query.dtype),
        activated(resources.scratch, step.num_tokens, layer.down.in_features, layer.query.dtype),
        spaces(resources, max(width, max(layer.output.in_features, layer.down.in_features))),
        attention(resources, step.plan, step.caches[0], num_heads),
        last_attention(resources, step.last_plan, step.caches[0], num_heads) {}

  int64_t width;
  int num_heads;
  ScratchRows<float> residual, wanted_residual;
  ScratchRows<float> heads;  // Each token's queries, keys and values.
  PackedRows normed, attended, activated;
  MatmulSpaces spaces;
  Attention attention, last_attention;
};

// One thread's way through the layers.
class Pass {
 public:
  Pass(const Step& step, const Activations& shared, Worker& worker, int num_threads)
      : step_(step),
        shared_(shared),
        worker_(worker),
        num_threads_(num_threads),
        space_(shared.spaces[worker.index]),
        residual_(shared.residual),
        num_rows_(step.num_tokens) {}

  void run() {
    for_each_row([&](int64_t row) { widen(row_at(step_.input, row), step_.input.dtype, residual_[row], width()); });
    for (int64_t i = 0; i < step_.num_layers; ++i) {
      const Layer& layer = step_.layers[i];
      const bool last = i + 1 == step_.num_layers;
      prepare_input(layer.norm_first ? &layer.attention_norm : nullptr);
      project_heads(layer);
      rotate_and_store(step_.caches[i]);
      if (last) keep_wanted_rows();
      attend(last ? shared_.last_attention : shared_.attention, last ? step_.last_plan : step_.plan, i);
      add_to_residual(shared_.attended, layer.output, layer.norm_first ? nullptr : &layer.attention_norm);
      prepare_input(layer.norm_first ? &layer.mlp_norm : nullptr);
      expand(layer);
      add_to_residual(shared_.activated, layer.down, layer.norm_first ? nullptr : &layer.mlp_norm);
    }
    for_each_row([&](int64_t row) { narrow(residual_[row], row_at(step_.output, row), step_.output.dtype, width()); });
  }

 private:
  int64_t width() const { return shared_.width; }

  // A task takes all the rows that share vectors when packed, so that threads do not share cache lines.
  template <class Visit>
  void for_each_row(const Visit& visit) {
    worker_.for_each(ceil_div(num_rows_, kQuads), [&](int64_t task) {
      for (int64_t row = task * kQuads; row < min((task + 1) * kQuads, num_rows_); ++row) visit(row);
    });
  }

  void prepare_input(const Norm* norm) {
    const PackedRows normed = shared_.normed.first(num_rows_);
    for_each_row([&](int64_t row) {
      if (norm) normalize(residual_[row], width(), *norm, space_.panel);
      normed.put(row, 0, norm ? space_.panel : residual_[row], width());
    });
  }

  // The three matrices make one loop.
  void project_heads(const Layer& layer) {
    const PackedRows& input = shared_.normed;
    const BlockGrid queries(input, layer.query.out_features, num_threads_);
    const BlockGrid keys(input, layer.key.out_features, num_threads_);
    worker_.for_each(queries.size() + 2 * keys.size(), [&](int64_t task) {
      Rows output = as_rows(shared_.heads);
      if (task < queries.size()) return multiply_into(input, layer.query, queries[task], output, false, space_);
      task -= queries.size();
      const bool is_value = task >= keys.size();
      output.data = row_at(output, 0, layer.query.out_features + is_value * layer.key.out_features);
      multiply_into(input, is_value ? layer.value : layer.key, keys[task % keys.size()], output, false, space_);
    });
  }

  void rotate_and_store(const Cache& cache) {
    const int head_dim = cache.head_dim, num_heads = shared_.num_heads;
    for_each_row([&](int64_t token) {
      float* heads = shared_.heads[token];
      for (int head = 0; head < num_heads + cache.num_kv_heads; ++head) {
        rotate(heads + head * head_dim, head_dim, step_.rope, token);
      }
      for (int head = 0; head < cache.num_kv_heads; ++head) {
        const float* key = heads + (num_heads + head) * head_dim;
        store_in_slot(key, key + cache.num_kv_heads * head_dim, cache, head, step_.slots[token]);
      }
    });
  }

  // Once the last layer's keys and values are stored, nothing depends on the other tokens.
  void keep_wanted_rows() {
    if (step_.num_rows == num_rows_) return;
    num_rows_ = step_.num_rows;
    for_each_row([&](int64_t row) { convert(residual_[step_.rows[row]], shared_.wanted_residual[row], width()); });
    residual_ = shared_.wanted_residual;
  }

  void attend(const Attention& attention, const AttentionPlan& plan, int64_t layer) {
    const Cache& cache = step_.caches[layer];
    const Heads query{shared_.heads.data, Dtype::float32, shared_.heads.stride, cache.head_dim};
    const PackedRows output = shared_.attended.first(num_rows_);
    attention.run(worker_, {query, plan, cache, step_.layers[layer].scale, {}, &output});
  }

  void add_to_residual(const PackedRows& all_rows, const Linear& linear, const Norm* norm_after) {
    const PackedRows input = all_rows.first(num_rows_);
    const BlockGrid grid(input, linear.out_features, num_threads_);
    worker_.for_each(grid.size(),
                     [&](int64_t task) { multiply_into(input, linear, grid[task], as_rows(residual_), true, space_); });
    if (norm_after) for_each_row([&](int64_t row) { normalize(residual_[row], width(), *norm_after, residual_[row]); });
  }

  // The first half of the MLP: silu(gate(x)) * up(x), or relu(up(x)).
  void expand(const Layer& layer) {
    const PackedRows input = shared_.normed.first(num_rows_), output = shared_.activated.first(num_rows_);
    const BlockGrid grid(input, layer.up.out_features, num_threads_, true);
    const bool gated = layer.gate.weight;
    worker_.for_each(grid.size(), [&](int64_t task) {
      const Block block = grid[task];
      const void* upcoming = weights_at(gated ? layer.gate : layer.up, block.feature + block.run_length);
      if (gated) multiply(input, layer.gate, block, space_.first, weights_at(layer.up, block.feature), space_);
      multiply(input, layer.up, block, space_.second, upcoming, space_);
      for (int64_t row = 0; row < block.num_rows; ++row) {
        const float* gates = space_.first.data + row * space_.first.stride;
        float* ups = space_.second.data + row * space_.second.stride;
        for (int64_t i = 0; i < block.num_runs * block.run_length; i += kLanes) {
          store(ups + i, gated ? silu(load(gates + i)) * load(ups + i) : max(Floats{}, load(ups + i)));
        }
      }
      for_each_run(block, space_.second, [&](int64_t row, int64_t feature, const float* values) {
        output.put(row, feature, values, block.run_length);
      });
    });
  }

  const Step& step_;
  const Activations& shared_;
  Worker& worker_;
  const int num_threads_;
  const MatmulSpace space_;
  ScratchRows<float> residual_;
  int64_t num_rows_;
};

}  // namespace

void run_layers(Resources resources, const Step& step) {
  const Activations shared(resources, step, step.layers[0]);
  run_team(resources.num_threads, [&](Worker& worker) { Pass(step, shared, worker, resources.num_threads).run(); });
}

}  // namespace hf_paged::HF_PAGED_ISA
