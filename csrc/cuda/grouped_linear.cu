// Launches the experts' matmul: 16 bytes of weights a thread where everything is aligned, else one element.
#include "cuda/kernels/grouped_linear.cuh"
#include "cuda/launch.cuh"

namespace hf_paged::cuda {
namespace {

template <typename T>
void multiply_dense_inputs(Stream stream, const GroupedLinearArgs& args) {
  const ExpertWeights& weights = args.weights;
  const int pack = pack_size<T>(
      args.shape.width, {args.hidden, {weights.data, weights.out_stride}, {weights.data, weights.expert_stride}});
  const auto kernel = pack == 1 ? &dense_inputs_kernel<T, 1> : &dense_inputs_kernel<T, kWidePack<T>>;
  const dim3 grid(args.shape.num_rows, ceil_div(weights.out_features, kDenseInputsOutputs));
  launch("grouped_linear", kernel, {grid, kGroupedThreads}, stream, args);
}

template <typename T>
void multiply_dense_outputs(Stream stream, const GroupedLinearArgs& args) {
  const ExpertWeights& weights = args.weights;
  const int pack =
      pack_size<T>(weights.out_features, {{weights.data, weights.in_stride}, {weights.data, weights.expert_stride}});
  const auto kernel = pack == 1 ? &dense_outputs_kernel<T, 1> : &dense_outputs_kernel<T, kWidePack<T>>;
  const dim3 grid(args.shape.num_rows, ceil_div(weights.out_features, kOutputLanes * pack));
  launch("grouped_linear", kernel, {grid, kGroupedThreads, pack * sizeof(WarpSums<1>)}, stream, args);
}

}  // namespace

void grouped_linear(Stream stream, const GroupedLinearArgs& args) {
  with_element_type(args.shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (args.weights.in_stride == 1) {
      multiply_dense_inputs<T>(stream, args);
    } else {
      multiply_dense_outputs<T>(stream, args);
    }
  });
}

}  // namespace hf_paged::cuda
