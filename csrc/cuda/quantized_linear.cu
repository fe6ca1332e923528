// Launches the kernels for quantized weights.
#include "cuda/kernels/quantized_linear.cuh"
#include "cuda/launch.cuh"

namespace hf_paged::cuda {
namespace {

template <typename T, int kBits>
auto linear_kernel(int compiled_arch) {
  if constexpr (std::is_same_v<T, float>) {
    return &quantized_linear_kernel<T, kBits, PlainSums<T>>;
  } else if constexpr (std::is_same_v<T, __half>) {
    return &quantized_linear_kernel<T, kBits, TensorCoreSums<T>>;
  } else {
    return compiled_arch >= 80 ? &quantized_linear_kernel<T, kBits, TensorCoreSums<T>>
                               : &quantized_linear_kernel<T, kBits, PlainSums<T>>;
  }
}

template <int kBits>
void launch_linear(Stream stream, const QuantizedLinearArgs& args) {
  const int compiled_arch = device_info(stream.device).compiled_arch;
  const auto kernel =
      with_element_type(args.dtype, [&](auto zero) { return linear_kernel<decltype(zero), kBits>(compiled_arch); });
  const int num_warps = std::min(ceil_div(args.weights.in_features, kWarpInputs<kBits>), +kMaxQuantizedWarps);
  const dim3 grid(args.group_starts ? args.num_rows : ceil_div(args.num_rows, kTileRows),
                  ceil_div(args.weights.out_features, kTileOutputs));
  launch("quantized_linear", kernel, {grid, num_warps * kWarpSize, num_warps * sizeof(TileSums), kStartsEarly}, stream,
         args);
}

}  // namespace

void quantized_linear(Stream stream, const QuantizedLinearArgs& args) {
  if (args.weights.bits == 8) {
    launch_linear<8>(stream, args);
  } else {
    launch_linear<4>(stream, args);
  }
}

void dequantize(Stream stream, const DequantizeArgs& args) {
  const auto kernel = with_element_type(args.dtype, [&](auto zero) {
    return args.weights.bits == 8 ? &dequantize_kernel<decltype(zero), 8> : &dequantize_kernel<decltype(zero), 4>;
  });
  const dim3 grid(args.weights.out_features, ceil_div(args.weights.in_features, kDequantizeThreads * kCodePack));
  launch("dequantize", kernel, {grid, kDequantizeThreads}, stream, args);
}

}  // namespace hf_paged::cuda
