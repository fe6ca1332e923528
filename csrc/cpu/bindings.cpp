// Tensors arrive as addresses and sizes that hf_paged/ops/cpu has checked. The indices in them are checked natively.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/batch.h"
#include "cpu/copy_blocks.h"
#include "cpu/isa.h"
#include "cpu/layer_stack.h"
#include "cpu/require.h"
#include "cpu/tuple_casters.h"

namespace py = pybind11;
using namespace hf_paged;

namespace {

// An address and a count of indices.
using IndexSpan = std::pair<uintptr_t, int64_t>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <class Index = int32_t>
std::vector<Index> copied(IndexSpan span) {
  const auto* first = reinterpret_cast<const Index*>(span.first);
  return std::vector<Index>(first, first + span.second);
}

// Calls a kernel with scratch memory that lasts for the call.
template <class Kernel, class... Arguments>
void launch(Kernel kernel, int num_threads, const Arguments&... arguments) {
  Scratch scratch(Scratch::Source::heap);
  kernel({scratch, num_threads}, arguments...);
}

void write_kv(const Build& build, Heads query, Heads key, Heads value, Heads rotated_query, int num_heads,
              const Batch& batch, Rope rope, Cache cache, int num_threads) {
  batch.check_fits(cache);
  launch(build.kernels->write_kv, num_threads, query, key, value, rotated_query, batch.num_tokens(), num_heads,
         batch.slots(), rope, cache);
}

void read_kv(const Build& build, Cache cache, IndexSpan span, Heads key, Heads value, int num_threads) {
  const std::vector<int64_t> slots = copied<int64_t>(span);
  const int64_t num_slots = cache.num_blocks * cache.block_size;
  for (int64_t slot : slots)
    require(slot >= 0 && slot < num_slots, "slot ", slot, " is outside a cache of ", num_slots, " slots");
  launch(build.kernels->read_kv, num_threads, cache, slots.data(), span.second, key, value);
}

void attention(const Build& build, Heads query, int num_heads, const Batch& batch, Cache cache, AttentionParams params,
               Rows output, int num_threads) {
  batch.check_fits(cache);
  const AttentionCall call{query, num_heads, batch.plan(params, cache.num_kv_heads, num_threads), cache, params};
  launch(build.kernels->attention, num_threads, call, output);
}

void norm(const Build& build, Rows input, Rows residual, int64_t num_rows, int64_t width, Norm weights, Rows output,
          Rows total, int num_threads) {
  launch(build.kernels->norm, num_threads, input, residual, num_rows, width, weights, output, total);
}

void activate(const Build& build, Rows input, int activation, Rows factor, int64_t num_rows, int64_t width, Rows output,
              int num_threads) {
  launch(build.kernels->activate, num_threads, input, Activation(activation), factor, num_rows, width, output);
}

void linear(const Build& build, Rows input, int64_t num_rows, Linear weights, Rows output, int num_threads) {
  launch(build.kernels->linear, num_threads, input, num_rows, weights, output);
}

void grouped_linear(const Build& build, Rows input, int64_t num_rows, IndexSpan group_starts, Linear experts,
                    Rows output, int num_threads) {
  const Indices starts = copied(group_starts);
  check_starts("group_starts", starts, num_rows);
  launch(build.kernels->grouped_linear, num_threads, input, starts.data(), group_starts.second - 1, experts, output);
}

void gated_delta_rule(const Build& build, DeltaRule rule, int64_t num_tokens, int64_t num_states,
                      IndexSpan query_starts, IndexSpan state_slots, int num_threads) {
  const Indices starts = copied(query_starts), slots = copied(state_slots);
  check_starts("query_starts", starts, num_tokens);
  check_state_slots(slots, num_states);
  launch(build.kernels->gated_delta_rule, num_threads, rule,
         StateBatch{starts.data(), slots.data(), state_slots.second});
}

void top_k(const Build& build, Rows logits, int64_t num_rows, int64_t width, TopK best, int num_threads) {
  launch(build.kernels->top_k, num_threads, logits, num_rows, width, best);
}

Batch* make_batch(IndexSpan slots, IndexSpan query_starts, IndexSpan context_lens, IndexSpan table_starts,
                  IndexSpan block_tables, int block_size) {
  return new Batch(copied(slots), copied(query_starts), copied(context_lens), copied(table_starts),
                   copied(block_tables), block_size);
}

LayerStack* make_stack(const Build& build, std::vector<Layer> layers) {
  return new LayerStack(*build.kernels, std::move(layers));
}

void run_stack(LayerStack& stack, Rows input, const std::vector<Cache>& caches, const std::vector<Rope>& ropes,
               const Batch& batch, std::optional<IndexSpan> rows, const std::vector<const Adapter*>& adapters,
               IndexSpan choices, Rows output, int num_threads) {
  stack.run(input, caches, ropes, batch, rows ? std::optional(copied(*rows)) : std::nullopt, adapters, copied(choices),
            output, num_threads);
}

// A kernel with its weights already converted: (input, num_rows, output, num_threads), both being dense rows.
template <class Launch>
py::cpp_function bound(Dtype dtype, int64_t in_features, int64_t out_features, Launch launch_on) {
  const auto call = [=](uintptr_t input, int64_t num_rows, uintptr_t output, int num_threads) {
    launch_on(Rows{reinterpret_cast<void*>(input), dtype, in_features}, num_rows,
              Rows{reinterpret_cast<void*>(output), dtype, out_features}, num_threads);
  };
  return py::cpp_function(call, WithoutGil());
}

py::cpp_function bind_linear(const Build& build, Linear weights) {
  return bound(weights.dtype, weights.in_features, weights.out_features,
               [kernel = build.kernels->linear, weights](Rows input, int64_t num_rows, Rows output, int num_threads) {
                 launch(kernel, num_threads, input, num_rows, weights, output);
               });
}

py::cpp_function bind_norm(const Build& build, Norm weights, int64_t width) {
  return bound(
      weights.dtype, width, width,
      [kernel = build.kernels->norm, weights, width](Rows input, int64_t num_rows, Rows output, int num_threads) {
        launch(kernel, num_threads, input, Rows{}, num_rows, width, weights, output, Rows{});
      });
}

py::cpp_function bind_mlp(const Build& build, Mlp weights) {
  return bound(weights.up.dtype, weights.up.in_features, weights.down.out_features,
               [kernel = build.kernels->mlp, weights](Rows input, int64_t num_rows, Rows output, int num_threads) {
                 launch(kernel, num_threads, input, num_rows, weights, output);
               });
}

void copy_pairs(const std::vector<Cache>& caches, IndexSpan pairs, int num_threads) {
  copy_blocks(caches, copied(pairs), num_threads);
}

}  // namespace

// The classes are local to the module, so that the tests can load an emulated build beside the real one.
PYBIND11_MODULE(_cpu, module) {
  module.doc() = "The CPU kernels of hf_paged.";
  py::class_<Batch>(module, "Batch", py::module_local()).def(py::init(&make_batch));
  py::class_<Build>(module, "Build", py::module_local())
      .def_readonly("isa", &Build::isa)
      .def("write_kv", &write_kv, WithoutGil())
      .def("read_kv", &read_kv, WithoutGil())
      .def("attention", &attention, WithoutGil())
      .def("norm", &norm, WithoutGil())
      .def("activate", &activate, WithoutGil())
      .def("linear", &linear, WithoutGil())
      .def("grouped_linear", &grouped_linear, WithoutGil())
      .def("gated_delta_rule", &gated_delta_rule, WithoutGil())
      .def("top_k", &top_k, WithoutGil())
      .def("bind_linear", &bind_linear)
      .def("bind_norm", &bind_norm)
      .def("bind_mlp", &bind_mlp);
  py::class_<Adapter>(module, "Adapter", py::module_local()).def(py::init<std::vector<std::vector<LowRank>>>());
  py::class_<LayerStack>(module, "LayerStack", py::module_local())
      .def(py::init(&make_stack))
      .def("run", &run_stack, WithoutGil());
  module.def("copy_blocks", &copy_pairs, WithoutGil());
  module.def("supported_builds", &supported_builds);
}
