// Lets Python pass each struct of operands.h as a tuple of its fields, with integers for pointers and enums.
#pragma once

#include <pybind11/pybind11.h>

#include <type_traits>

#include "cpu/operands.h"

namespace pybind11::detail {

template <class Struct, auto... kFields>
struct tuple_of_fields_caster {
  PYBIND11_TYPE_CASTER(Struct, const_name("tuple"));

  bool load(handle source, bool) {
    if (!PyTuple_Check(source.ptr()) || PyTuple_GET_SIZE(source.ptr()) != sizeof...(kFields)) return false;
    Py_ssize_t index = 0;
    (load_field(PyTuple_GET_ITEM(source.ptr(), index++), value.*kFields), ...);
    return true;
  }

  template <class Field>
  static void load_field(handle item, Field& field) {
    if constexpr (std::is_pointer_v<Field> || std::is_enum_v<Field>) {
      field = Field(item.cast<uintptr_t>());
    } else if constexpr (std::is_array_v<Field>) {
      for (size_t i = 0; i < std::extent_v<Field>; ++i) load_field(item.cast<tuple>()[i], field[i]);
    } else {
      field = item.cast<Field>();
    }
  }
};

#define HF_PAGED_FROM_TUPLE(Struct, ...) \
  template <>                            \
  struct type_caster<Struct> : tuple_of_fields_caster<Struct, __VA_ARGS__> {}

using hf_paged::AttentionParams, hf_paged::Cache, hf_paged::DeltaRule, hf_paged::Heads, hf_paged::Layer,
    hf_paged::Linear, hf_paged::LowRank, hf_paged::Mlp, hf_paged::Norm, hf_paged::Quantization, hf_paged::Rope,
    hf_paged::Router, hf_paged::Rows, hf_paged::SelfAttention, hf_paged::SublayerNorms, hf_paged::TopK;

HF_PAGED_FROM_TUPLE(Rows, &Rows::data, &Rows::dtype, &Rows::stride);
HF_PAGED_FROM_TUPLE(Heads, &Heads::data, &Heads::dtype, &Heads::token_stride, &Heads::head_stride);
HF_PAGED_FROM_TUPLE(Quantization, &Quantization::bits, &Quantization::is_signed, &Quantization::scales,
                    &Quantization::zeros, &Quantization::scale_dtype, &Quantization::num_groups,
                    &Quantization::scale_stride, &Quantization::expert_scale_stride);
HF_PAGED_FROM_TUPLE(Linear, &Linear::weight, &Linear::bias, &Linear::dtype, &Linear::out_features, &Linear::in_features,
                    &Linear::transposed, &Linear::stride, &Linear::expert_stride, &Linear::expert_bias_stride,
                    &Linear::quantization);
HF_PAGED_FROM_TUPLE(LowRank, &LowRank::a, &LowRank::b, &LowRank::bias, &LowRank::dtype, &LowRank::rank,
                    &LowRank::scale);
HF_PAGED_FROM_TUPLE(Norm, &Norm::weight, &Norm::bias, &Norm::dtype, &Norm::eps, &Norm::kind, &Norm::weight_offset);
HF_PAGED_FROM_TUPLE(Rope, &Rope::cos, &Rope::sin, &Rope::num_pairs);
HF_PAGED_FROM_TUPLE(Cache, &Cache::data, &Cache::dtype, &Cache::num_blocks, &Cache::num_kv_heads, &Cache::block_size,
                    &Cache::key_dim, &Cache::value_dim, &Cache::is_int8);
HF_PAGED_FROM_TUPLE(AttentionParams, &AttentionParams::scale, &AttentionParams::window, &AttentionParams::chunk,
                    &AttentionParams::soft_cap, &AttentionParams::sinks, &AttentionParams::alibi_slopes);
HF_PAGED_FROM_TUPLE(Mlp, &Mlp::gate, &Mlp::up, &Mlp::down, &Mlp::activation);
HF_PAGED_FROM_TUPLE(Router, &Router::scores, &Router::top_k, &Router::renormalize);
HF_PAGED_FROM_TUPLE(SelfAttention, &SelfAttention::projections, &SelfAttention::output, &SelfAttention::params,
                    &SelfAttention::interleaved, &SelfAttention::query_norm, &SelfAttention::key_norm);
HF_PAGED_FROM_TUPLE(SublayerNorms, &SublayerNorms::before, &SublayerNorms::after, &SublayerNorms::after_sum);
HF_PAGED_FROM_TUPLE(Layer, &Layer::attention, &Layer::attention_norms, &Layer::mlp, &Layer::router, &Layer::mlp_norms,
                    &Layer::residual_scale, &Layer::is_parallel);
HF_PAGED_FROM_TUPLE(DeltaRule, &DeltaRule::query, &DeltaRule::key, &DeltaRule::value, &DeltaRule::output,
                    &DeltaRule::log_decay, &DeltaRule::beta, &DeltaRule::states, &DeltaRule::num_key_heads,
                    &DeltaRule::num_heads, &DeltaRule::key_dim, &DeltaRule::value_dim);
HF_PAGED_FROM_TUPLE(TopK, &TopK::values, &TopK::token_ids, &TopK::logsumexp, &TopK::k);

#undef HF_PAGED_FROM_TUPLE

}  // namespace pybind11::detail
