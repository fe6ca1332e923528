// Exports api.h as hf_paged._cuda. A struct crosses as a tuple of its fields, and a pointer as an integer.
#include <pybind11/pybind11.h>

#include "cuda/api.h"
#include "cuda/low_rank.h"
#include "cuda/pick.h"

namespace hf_paged::cuda {
namespace {

namespace py = pybind11;

template <typename Field>
void unpack(py::handle source, Field& field) {
  field = source.cast<Field>();
}

template <typename Pointee>
void unpack(py::handle source, Pointee*& field) {
  field = reinterpret_cast<Pointee*>(source.cast<uintptr_t>());
}

void unpack(py::handle source, DType& field) { field = static_cast<DType>(source.cast<int>()); }
void unpack(py::handle source, Activation& field) { field = static_cast<Activation>(source.cast<int>()); }

template <typename Item>
void unpack(py::handle source, std::vector<Item>& field);

template <typename... Fields>
void unpack_fields(py::handle source, Fields&... fields);

void unpack(py::handle source, Stream& s) { unpack_fields(source, s.device, s.handle); }
void unpack(py::handle source, Heads& h) { unpack_fields(source, h.data, h.num_heads, h.token_stride, h.head_stride); }
void unpack(py::handle source, Rows& r) { unpack_fields(source, r.data, r.stride); }
void unpack(py::handle source, RowShape& s) { unpack_fields(source, s.dtype, s.num_rows, s.width); }

void unpack(py::handle source, Cache& c) {
  unpack_fields(source, c.address, c.dtype, c.is_int8, c.num_kv_heads, c.block_bits, c.key_dim, c.value_dim);
}

void unpack(py::handle source, Batch& b) {
  unpack_fields(source, b.slots, b.query_starts, b.context_lens, b.table_starts, b.block_tables, b.num_tokens,
                b.num_seqs, b.max_query_len);
}

void unpack(py::handle source, Scoring& s) {
  unpack_fields(source, s.scale, s.window, s.chunk, s.soft_cap, s.sinks, s.alibi_slopes);
}

void unpack(py::handle source, ExpertWeights& w) {
  unpack_fields(source, w.data, w.num_experts, w.out_features, w.expert_stride, w.out_stride, w.in_stride);
}

void unpack(py::handle source, Table& t) { unpack_fields(source, t.data, t.expert_stride, t.row_stride); }

void unpack(py::handle source, QuantizedWeights& w) {
  unpack_fields(source, w.codes, w.scales, w.zeros, w.scale_dtype, w.bits, w.is_signed, w.out_features, w.in_features,
                w.group_size);
}

void unpack(py::handle source, HeadNorm& n) { unpack_fields(source, n.weight, n.weight_offset, n.eps); }
void unpack(py::handle source, LinearPart& p) { unpack_fields(source, p.weight, p.bias, p.out_features); }

void unpack(py::handle source, LinearArgs& a) {
  unpack_fields(source, a.shape, a.hidden, a.parts[0], a.parts[1], a.parts[2], a.is_gated, a.activation, a.output,
                a.output_stride, a.is_output_float32);
}

void unpack(py::handle source, WriteKvArgs& a) {
  unpack_fields(source, a.query, a.key, a.value, a.cache, a.batch, a.cos, a.sin, a.num_angles, a.query_norm, a.key_norm,
                a.rotated_query);
}

void unpack(py::handle source, AttentionArgs& a) {
  unpack_fields(source, a.query, a.cache, a.batch, a.scoring, a.max_pairs, a.output, a.workspace);
}

void unpack(py::handle source, CopyBlocksArgs& a) {
  unpack_fields(source, a.layers, a.block_bytes, a.pairs, a.num_pairs);
}

void unpack(py::handle source, NormArgs& a) {
  unpack_fields(source, a.shape, a.hidden, a.residual, a.weight, a.bias, a.weight_offset, a.eps, a.centered, a.output,
                a.total);
}

void unpack(py::handle source, ActivateArgs& a) {
  unpack_fields(source, a.shape, a.hidden, a.factor, a.activation, a.output);
}

void unpack(py::handle source, GroupedLinearArgs& a) {
  unpack_fields(source, a.shape, a.hidden, a.group_starts, a.weights, a.bias, a.output);
}

void unpack(py::handle source, QuantizedLinearArgs& a) {
  unpack_fields(source, a.dtype, a.hidden, a.num_rows, a.group_starts, a.num_experts, a.weights, a.bias, a.output,
                a.is_output_float32);
}

void unpack(py::handle source, DequantizeArgs& a) { unpack_fields(source, a.dtype, a.weights, a.output); }

void unpack(py::handle source, DeltaRuleArgs& a) {
  unpack_fields(source, a.dtype, a.query, a.key, a.value, a.key_dim, a.value_dim, a.log_decay, a.beta, a.states,
                a.query_starts, a.slots, a.num_seqs, a.output);
}

void unpack(py::handle source, PickArgs& a) {
  unpack_fields(source, a.logits, a.num_rows, a.vocab_size, a.rows, a.newest, a.picks);
}

void unpack(py::handle source, TileTokensArgs& a) {
  unpack_fields(source, a.choices, a.num_tokens, a.num_choices, a.tiles, a.num_tiles);
}

void unpack(py::handle source, AdaptedLinear& l) { unpack_fields(source, l.output, l.out_features, l.terms); }

void unpack(py::handle source, AddAdaptersArgs& a) {
  unpack_fields(source, a.shape, a.hidden, a.output_dtype, a.linears, a.tiles, a.num_tiles, a.workspace, a.max_rank);
}

template <typename Item>
void unpack(py::handle source, std::vector<Item>& field) {
  for (py::handle item : source) unpack(item, field.emplace_back());
}

template <typename... Fields>
void unpack_fields(py::handle source, Fields&... fields) {
  const auto items = source.cast<py::tuple>();
  if (items.size() != sizeof...(fields)) throw py::type_error("hf_paged._cuda does not match its package; rebuild it");
  size_t index = 0;
  (unpack(items[index++], fields), ...);
}

template <typename Struct>
Struct unpacked(py::handle source) {
  Struct result;
  unpack(source, result);
  return result;
}

template <typename Args>
void export_launcher(py::module_& module, const char* name, void (*launcher)(Stream, const Args&)) {
  module.def(name, [launcher](py::handle stream_fields, const py::args& fields) {
    const auto stream = unpacked<Stream>(stream_fields);
    const auto args = unpacked<Args>(fields);
    py::gil_scoped_release released;
    launcher(stream, args);
  });
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  export_launcher(module, "write_kv", write_kv);
  export_launcher(module, "attention", attention);
  export_launcher(module, "copy_blocks", copy_blocks);
  export_launcher(module, "norm", norm);
  export_launcher(module, "activate", activate);
  export_launcher(module, "linear", linear);
  export_launcher(module, "grouped_linear", grouped_linear);
  export_launcher(module, "quantized_linear", quantized_linear);
  export_launcher(module, "dequantize", dequantize);
  export_launcher(module, "gated_delta_rule", gated_delta_rule);
  export_launcher(module, "pick", pick);
  export_launcher(module, "tile_tokens", tile_tokens);
  export_launcher(module, "add_adapters", add_adapters);
  module.def("compiled_arch", [](int device) { return device_info(device).compiled_arch; });
  module.def("attention_workspace_floats",
             [](int device, py::handle query, py::handle cache, py::handle batch, py::handle scoring) {
               return attention_workspace_floats(device, unpacked<Heads>(query), unpacked<Cache>(cache),
                                                 unpacked<Batch>(batch), unpacked<Scoring>(scoring));
             });
}

}  // namespace hf_paged::cuda
