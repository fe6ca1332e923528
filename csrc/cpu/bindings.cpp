// Tensors arrive as addresses and sizes that hf_paged/ops/cpu has checked. The indices in them are checked natively.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/attention_planner.h"
#include "cpu/batch.h"
#include "cpu/copy_blocks.h"
#include "cpu/isa.h"
#include "cpu/layer_stack.h"
#include "cpu/tuple_casters.h"

namespace py = pybind11;
using namespace hf_paged;

namespace {

// An address and a count of int32.
using IndexSpan = std::pair<uintptr_t, int64_t>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

Indices copied(IndexSpan span) {
  const auto* first = reinterpret_cast<const int32_t*>(span.first);
  return Indices(first, first + span.second);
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

void attention(const Build& build, Heads query, int num_heads, const Batch& batch, Cache cache, float scale,
               Rows output, int num_threads) {
  batch.check_fits(cache);
  const AttentionPlanner planner(batch.queries(), cache.num_kv_heads, num_threads);
  launch(build.kernels->attention, num_threads, query, num_heads, planner.plan(), cache, scale, output);
}

void norm(const Build& build, Rows input, Rows residual, int64_t num_rows, int64_t width, Norm weights, Rows output,
          Rows total, int num_threads) {
  launch(build.kernels->norm, num_threads, input, residual, num_rows, width, weights, output, total);
}

void silu_mul(const Build& build, Rows gate, Rows up, int64_t num_rows, int64_t width, Rows output, int num_threads) {
  launch(build.kernels->silu_mul, num_threads, gate, up, num_rows, width, output);
}

void linear(const Build& build, Rows input, int64_t num_rows, Linear weights, Rows output, int num_threads) {
  launch(build.kernels->linear, num_threads, input, num_rows, weights, output);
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

void run_stack(LayerStack& stack, Rows input, const std::vector<Cache>& caches, const Batch& batch, Rope rope,
               IndexSpan rows, Rows output, int num_threads) {
  stack.run(input, caches, batch, rope, copied(rows), output, num_threads);
}

void copy_pairs(const std::vector<Cache>& caches, IndexSpan pairs, int num_threads) {
  copy_blocks(caches, copied(pairs), num_threads);
}

}  // namespace

// The classes are local to the module, so that the tests can load an emulated build beside the real one.
PYBIND11_MODULE(_cpu, module) {
  module.doc() = "The CPU kernels of hf_paged.";
  py::class_<Batch>(module, "Batch", py::module_local())
      .def(py::init(&make_batch))
      .def_property_readonly("num_tokens", &Batch::num_tokens);
  py::class_<Build>(module, "Build", py::module_local())
      .def_readonly("isa", &Build::isa)
      .def("write_kv", &write_kv, WithoutGil())
      .def("attention", &attention, WithoutGil())
      .def("norm", &norm, WithoutGil())
      .def("silu_mul", &silu_mul, WithoutGil())
      .def("linear", &linear, WithoutGil())
      .def("top_k", &top_k, WithoutGil());
  py::class_<LayerStack>(module, "LayerStack", py::module_local())
      .def(py::init(&make_stack))
      .def("run", &run_stack, WithoutGil());
  module.def("copy_blocks", &copy_pairs, WithoutGil());
  module.def("supported_builds", &supported_builds);
}
