// All the layers of a step in one parallel region. The residual stream stays in float32 from the first to the last.
#include "cpu/kernels/attention.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/experts.h"
#include "cpu/kernels/low_rank.h"
#include "cpu/kernels/mlp.h"
#include "cpu/kernels/rowwise.h"
#include "cpu/kernels/write_kv.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

bool is_present(const Norm& norm) { return norm.kind != NormKind::none; }

// Attention delivers a head at a time, and a group that is rounded together could straddle two.
bool rounds_across_heads(const Layer& layer, const LayerStep& step) {
  return layer.attention.output.quantization.bits && step.cache.value_dim % kGroupColumns;
}

// The most that any layer needs.
struct Limits {
  explicit Limits(const Step& step)
      : dtype(step.layers[0].attention.output.dtype), width(step.layers[0].attention.output.out_features) {
    for (int64_t i = 0; i < step.num_layers; ++i) {
      const Layer& layer = step.layers[i];
      int64_t projected = 0;
      for (const Linear& projection : layer.attention.projections) projected += projection.out_features;
      heads_width = max(heads_width, projected);
      attended_width = max(attended_width, layer.attention.output.in_features);
      inner_width = max(inner_width, layer.mlp.down.in_features);
      attention.include(step.layer_steps[i].plan, step.layer_steps[i].cache, step.layer_steps[i].num_heads);
      experts.include(layer);
      if (rounds_across_heads(layer, step.layer_steps[i])) unrounded_width = attended_width;
      for (const Linear& projection : layer.attention.projections) forms.include(projection);
      forms.include(layer.attention.output);
      forms.include(layer.mlp.up);
      forms.include(layer.mlp.down);
      forms.include(layer.router.scores);
    }
    forms.floats |= step.max_rank > 0;
  }

  Dtype dtype;
  int64_t width, heads_width = 0, attended_width = 0, inner_width = 0, unrounded_width = 0;
  Forms forms;
  AttentionNeeds attention;
  Experts::Limits experts;
};

// What the threads share.
struct Activations {
  Activations(Resources resources, const Step& step, const Limits& limits)
      : width(limits.width),
        residual(resources.scratch, step.num_tokens, width),
        wanted_residual(resources.scratch, step.num_rows, width),
        result(resources.scratch, step.num_tokens, width),
        for_experts(resources.scratch, limits.experts.top_k ? step.num_tokens : 0, width),
        heads(resources.scratch, step.num_tokens, limits.heads_width),
        shrunk(resources.scratch, step.num_tokens, kMaxProjections * step.max_rank),
        unrounded(resources.scratch, step.num_tokens, limits.unrounded_width),
        normed(resources.scratch, step.num_tokens, width, limits.dtype, limits.forms),
        attended(resources.scratch, step.num_tokens, limits.attended_width, limits.dtype, limits.forms),
        inner(resources.scratch, step.num_tokens, limits.inner_width, limits.dtype, limits.forms),
        spaces(resources, step.num_tokens, max(width, max(limits.attended_width, limits.inner_width))),
        attention(resources, limits.attention),
        experts(resources.scratch, step.num_tokens, limits.experts, limits.dtype) {}

  int64_t width;
  ScratchRows<float> residual, wanted_residual;
  ScratchRows<float> result;       // Of a sublayer, when it cannot go straight into the residual.
  ScratchRows<float> for_experts;  // Their input, and then their result.
  ScratchRows<float> heads;        // Each token's queries, keys and values.
  ScratchRows<float> shrunk;       // Between the two matrices of each token's adapter.
  ScratchRows<float> unrounded;    // Attention's result, where it `rounds_across_heads`.
  PackedRows normed, attended, inner;
  MatmulSpaces spaces;
  Attention attention;
  Experts experts;
};

struct ProjectedHeads {
  Heads query, key, value;
};

ProjectedHeads locate_heads(const ScratchRows<float>& rows, const LayerStep& step, bool interleaved) {
  const int64_t key_dim = step.cache.key_dim, value_dim = step.cache.value_dim;
  const auto from = [&](int64_t column, int64_t head_stride) {
    return Heads{rows.data + column, Dtype::float32, rows.stride, interleaved ? 2 * key_dim + value_dim : head_stride};
  };
  const int64_t first_key = interleaved ? key_dim : step.num_heads * key_dim;
  const int64_t first_value = first_key + (interleaved ? key_dim : step.cache.num_kv_heads * key_dim);
  return {from(0, key_dim), from(first_key, key_dim), from(first_value, value_dim)};
}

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
    for (layer_ = 0; layer_ < step_.num_layers; ++layer_) {
      run_layer(step_.layers[layer_], step_.layer_steps[layer_], layer_ + 1 == step_.num_layers);
    }
    for_each_row([&](int64_t row) { narrow(residual_[row], row_at(step_.output, row), step_.output.dtype, width()); });
  }

 private:
  int64_t width() const { return shared_.width; }
  // Adapters read the floats.
  PackedRows input_of(const Linear* readers, int count, const PackedRows& memory) const {
    Forms forms;
    for (int i = 0; i < count; ++i) forms.include(readers[i]);
    forms.floats |= step_.max_rank > 0;
    return memory.part(num_rows_, readers->in_features).only(forms);
  }
  LayerAdapters adapters() const {
    return {num_rows_ == step_.num_tokens ? step_.adapters : step_.wanted_adapters, layer_, shared_.shrunk,
            step_.max_rank};
  }

  // A task takes all the rows that share vectors when packed, so that threads do not share cache lines.
  template <class Visit>
  void for_each_row(const Visit& visit) {
    worker_.for_each(ceil_div(num_rows_, kQuads), [&](int64_t task) {
      for (int64_t row = task * kQuads; row < min((task + 1) * kQuads, num_rows_); ++row) visit(row);
    });
  }

  void run_layer(const Layer& layer, const LayerStep& step, bool is_last) {
    const SelfAttention& attention = layer.attention;
    const ProjectedHeads heads = locate_heads(shared_.heads, step, attention.interleaved);
    const PackedRows input = input_of(attention.projections, kMaxProjections, shared_.normed);
    prepare_input(layer.attention_norms.before, input, false);
    project_heads(attention, input);
    rotate_and_store(attention, step, heads);
    if (is_last) keep_wanted_rows();
    const PackedRows attended = input_of(&attention.output, 1, shared_.attended);
    const AttentionCall call{heads.query, step.num_heads, step.plan, step.cache, attention.params};
    const bool packs_later = rounds_across_heads(layer, step);
    shared_.attention.run(worker_, call, as_rows(shared_.unrounded), packs_later ? nullptr : &attended);
    if (packs_later) pack_all(worker_, as_rows(shared_.unrounded), attention.output.in_features, attended, space_);

    const bool has_experts = layer.router.top_k;
    const PackedRows normed = input_of(has_experts ? &layer.router.scores : &layer.mlp.up, 1, shared_.normed);
    if (layer.is_parallel) prepare_input(layer.mlp_norms.before, normed, has_experts);
    add_product(attended, attention.output, kOutputSite, layer.attention_norms, layer.residual_scale);
    if (!layer.is_parallel) prepare_input(layer.mlp_norms.before, normed, has_experts);
    if (has_experts) {
      shared_.experts.run(worker_, num_threads_, layer, normed, shared_.for_experts, space_);
      return add_result(shared_.for_experts, layer.mlp_norms, layer.residual_scale);
    }
    const PackedRows inner = input_of(&layer.mlp.down, 1, shared_.inner);
    const LayerAdapters own = adapters();
    own.shrink(worker_, num_threads_, normed, width(), kGateSite, 2, space_);
    expand_all(worker_, num_threads_, normed, layer.mlp, inner, space_, own.any(kGateSite, 2) ? &own : nullptr);
    add_product(inner, layer.mlp.down, kDownSite, layer.mlp_norms, layer.residual_scale);
  }

  void prepare_input(const Norm& norm, const PackedRows& packed, bool for_experts) {
    for_each_row([&](int64_t row) {
      if (is_present(norm)) normalize(residual_[row], width(), norm, space_.panel);
      const float* values = is_present(norm) ? space_.panel : residual_[row];
      packed.put(row, 0, values, width());
      if (for_experts) convert(values, shared_.for_experts[row], width());
    });
  }

  // All the projections make one loop.
  void project_heads(const SelfAttention& attention, const PackedRows& input) {
    BlockGrid grids[kMaxProjections];
    int64_t num_tasks = 0;
    for (int i = 0; i < kMaxProjections; ++i) {
      grids[i] = BlockGrid(input, attention.projections[i], num_threads_);
      num_tasks += grids[i].size();
    }
    worker_.for_each(num_tasks, [&](int64_t task) {
      Rows output = as_rows(shared_.heads);
      int i = 0;
      for (; task >= grids[i].size(); ++i) {
        task -= grids[i].size();
        output.data = row_at(output, 0, attention.projections[i].out_features);
      }
      multiply_into(input, attention.projections[i], grids[i][task], output, false, space_);
    });
    adapters().shrink(worker_, num_threads_, input, width(), 0, kMaxProjections, space_);
    adapters().add_all(worker_, 0, kMaxProjections, attention.projections, as_rows(shared_.heads));
  }

  void rotate_and_store(const SelfAttention& attention, const LayerStep& step, const ProjectedHeads& heads) {
    for_each_row([&](int64_t token) {
      const auto prepare = [&](Heads all, int head, const Norm& norm) {
        float* features = static_cast<float*>(head_at(all, token, head));
        if (is_present(norm)) normalize(features, step.cache.key_dim, norm, features);
        rotate(features, step.rope, token);
        return features;
      };
      for (int head = 0; head < step.num_heads; ++head) prepare(heads.query, head, attention.query_norm);
      for (int head = 0; head < step.cache.num_kv_heads; ++head) {
        const float* value = static_cast<float*>(head_at(heads.value, token, head));
        store_in_slot(prepare(heads.key, head, attention.key_norm), value, step.cache, head, step_.slots[token]);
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

  // Ends a sublayer whose result is `linear(input)`.
  void add_product(const PackedRows& input, const Linear& linear, int site, const SublayerNorms& norms, float scale) {
    const bool is_plain_sum = scale == 1 && !is_present(norms.after) && !is_present(norms.after_sum);
    const Rows output = as_rows(is_plain_sum ? residual_ : shared_.result);
    multiply_all(worker_, num_threads_, input, linear, output, is_plain_sum, space_);
    adapters().shrink(worker_, num_threads_, input, linear.in_features, site, 1, space_);
    adapters().add_all(worker_, site, 1, &linear, output);
    if (!is_plain_sum) add_result(shared_.result, norms, scale);
  }

  void add_result(const ScratchRows<float>& results, const SublayerNorms& norms, float scale) {
    for_each_row([&](int64_t row) {
      float *result = results[row], *residual = residual_[row];
      if (is_present(norms.after)) normalize(result, width(), norms.after, result);
      for (int64_t i = 0; i < width(); i += kLanes) store(residual + i, load(residual + i) + load(result + i) * scale);
      if (is_present(norms.after_sum)) normalize(residual, width(), norms.after_sum, residual);
    });
  }

  const Step& step_;
  const Activations& shared_;
  Worker& worker_;
  const int num_threads_;
  const MatmulSpace space_;
  ScratchRows<float> residual_;
  int64_t num_rows_, layer_ = 0;
};

}  // namespace

void run_layers(Resources resources, const Step& step) {
  const Activations shared(resources, step, Limits(step));
  run_team(resources.num_threads, [&](Worker& worker) { Pass(step, shared, worker, resources.num_threads).run(); });
}

}  // namespace hf_paged::HF_PAGED_ISA
