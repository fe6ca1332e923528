// Launches the norms and the activations: 16 bytes a thread where everything is aligned, else one element.
#include <algorithm>

#include "cuda/kernels/rowwise.cuh"
#include "cuda/launch.cuh"

namespace hf_paged::cuda {
namespace {

int threads_for(int num_packs) { return std::clamp(ceil_div(num_packs, kWarpSize), 1, +kMaxRowWarps) * kWarpSize; }

}  // namespace

void norm(Stream stream, const NormArgs& args) {
  with_element_type(args.shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int pack = pack_size<T>(args.shape.width, {args.hidden, args.residual, {args.weight, 0}, {args.bias, 0}});
    const LaunchShape shape{dim3(args.shape.num_rows), threads_for(args.shape.width / pack), kNormSharedBytes,
                            kStartsEarly};
    launch("norm", pack == 1 ? &norm_kernel<T, 1> : &norm_kernel<T, kWidePack<T>>, shape, stream, args);
  });
}

void activate(Stream stream, const ActivateArgs& args) {
  with_element_type(args.shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int pack = pack_size<T>(args.shape.width, {args.hidden, args.factor});
    const int num_packs = args.shape.width / pack, num_threads = threads_for(num_packs);
    const LaunchShape shape{dim3(args.shape.num_rows, ceil_div(num_packs, num_threads)), num_threads, 0, kStartsEarly};
    launch("activate", pack == 1 ? &activate_kernel<T, 1> : &activate_kernel<T, kWidePack<T>>, shape, stream, args);
  });
}

}  // namespace hf_paged::cuda
