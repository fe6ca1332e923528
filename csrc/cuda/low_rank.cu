// Launches LoRA's two products: once each, unless the step has more adapters than a kernel's arguments hold.
#include <cstring>

#include "cuda/kernels/low_rank.cuh"
#include "cuda/kernels/token_tiles.cuh"
#include "cuda/launch.cuh"

namespace hf_paged::cuda {
namespace {

// Lists the terms of as many choices from `params.first_choice` on as fit. Returns how many terms that is.
int fill_table(LowRankParams& params, const std::vector<AdaptedLinear>& linears) {
  const int num_choices = std::min<int>(linears[0].terms.size() - params.first_choice, kMaxTableChoices);
  int num_terms = 0, site = 0;
  for (params.num_choices = 0; params.num_choices < num_choices; ++params.num_choices) {
    const int choice = params.first_choice + params.num_choices;
    size_t num_bytes = 0;
    for (const AdaptedLinear& linear : linears) num_bytes += linear.terms[choice].size();
    if (num_terms + num_bytes / sizeof(LowRankTerm) > kMaxLowRankTerms) break;
    for (const AdaptedLinear& linear : linears) {
      const std::string& terms = linear.terms[choice];
      std::memcpy(params.terms + num_terms, terms.data(), terms.size());
      num_terms += terms.size() / sizeof(LowRankTerm);
      params.term_starts[++site] = num_terms;
    }
  }
  return num_terms;
}

}  // namespace

void tile_tokens(Stream stream, const TileTokensArgs& args) {
  launch("tile_tokens", &tile_tokens_kernel, {dim3(1), kTilingThreads, args.num_choices * sizeof(int)}, stream, args);
}

void add_adapters(Stream stream, const AddAdaptersArgs& args) {
  LowRankParams params{args.shape, args.hidden, args.tiles, args.workspace, args.max_rank};
  const int num_linears = args.linears.size(), num_choices = args.linears[0].terms.size();
  int widest = 0;
  for (int i = 0; i < num_linears; ++i) {
    params.outputs[i] = {args.linears[i].output, args.linears[i].out_features};
    widest = std::max(widest, args.linears[i].out_features);
  }
  const dim3 ranks(args.num_tiles, args.max_rank / kRankStep, num_linears);
  const dim3 columns(args.num_tiles, ceil_div(widest, kExpandThreads * kExpandColumns), num_linears);
  for (; params.first_choice < num_choices; params.first_choice += params.num_choices) {
    if (!fill_table(params, args.linears)) continue;
    with_element_type(args.shape.dtype, [&](auto zero) {
      using T = decltype(zero);
      const int num_warps = std::min(ceil_div(args.shape.width, kWidePack<T> * kWarpSize), kMaxShrinkWarps);
      const LaunchShape shape{ranks, num_warps * kWarpSize, num_warps * kWarpSize * sizeof(float), kStartsEarly};
      launch("shrink", &shrink_kernel<T>, shape, stream, params);
    });
    with_element_type(args.output_dtype, [&](auto zero) {
      launch("expand", &expand_kernel<decltype(zero)>, {columns, kExpandThreads, 0, kStartsEarly}, stream, params);
    });
  }
}

}  // namespace hf_paged::cuda
