// Launches the matmul for few rows.
#include "cuda/kernels/linear.cuh"
#include "cuda/launch.cuh"

namespace hf_paged::cuda {
namespace {

template <typename T, int kRowTiles, int kWeightTiles, int kSteps, int kMaxWarps>
void launch_linear(Stream stream, const LinearArgs& args) {
  int num_tiles = 0;
  for (int part = 0; part < (args.is_gated ? 1 : kMaxLinearParts); ++part) {
    num_tiles += WeightTile<2 * kWeightTiles>::num_tiles(args, part);
  }
  // With few tiles, only more warps in each can keep enough loads on their way.
  const int most_warps = num_tiles < device_info(stream.device).num_sms ? kMaxWarps : 8;
  const int num_warps = std::min(ceil_div(args.shape.width, kSteps * kLinearStepInputs), most_warps);
  const size_t shared_bytes = num_warps * sizeof(float[8 * kRowTiles][16 * kWeightTiles]);
  const LaunchShape shape{dim3(num_tiles), num_warps * kWarpSize, shared_bytes, kStartsEarly};
  launch("linear", &linear_kernel<T, kRowTiles, kWeightTiles, kSteps, kMaxWarps>, shape, stream, args);
}

template <typename T>
void launch_linear(Stream stream, const LinearArgs& args) {
  if (args.shape.num_rows <= 8) return launch_linear<T, 1, 1, 4, 16>(stream, args);
  if (args.shape.num_rows <= 16) return launch_linear<T, 2, 1, 2, 16>(stream, args);
  launch_linear<T, 4, 2, 2, 8>(stream, args);
}

}  // namespace

void linear(Stream stream, const LinearArgs& args) {
  if (args.shape.dtype == DType::kFloat16) return launch_linear<__half>(stream, args);
  launch_linear<__nv_bfloat16>(stream, args);
}

}  // namespace hf_paged::cuda
