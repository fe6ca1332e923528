// Launches the gated delta rule.
#include "cuda/kernels/delta_rule.cuh"
#include "cuda/launch.cuh"

namespace hf_paged::cuda {
namespace {

template <int kMaxKeyDim>
void launch_delta_rule(Stream stream, const DeltaRuleArgs& args) {
  const auto kernel =
      with_element_type(args.dtype, [](auto zero) { return &delta_rule_kernel<decltype(zero), kMaxKeyDim>; });
  const dim3 grid(args.num_seqs, args.value.num_heads, ceil_div(args.value_dim, kDeltaColumns));
  launch("gated_delta_rule", kernel, {grid, kDeltaThreads, kStagedTokens * sizeof(StagedToken<kMaxKeyDim>)}, stream,
         args);
}

}  // namespace

void gated_delta_rule(Stream stream, const DeltaRuleArgs& args) {
  if (args.key_dim <= 128) {
    launch_delta_rule<128>(stream, args);
  } else {
    launch_delta_rule<256>(stream, args);
  }
}

}  // namespace hf_paged::cuda
