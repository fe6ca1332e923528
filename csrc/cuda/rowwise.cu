// Launches the norms and the activation: 16 bytes a thread where everything is aligned, else one element.
#include <algorithm>
#include <initializer_list>

#include "cuda/kernels/rowwise.cuh"
#include "cuda/launch.cuh"

namespace hf_paged::cuda {
namespace {

template <typename T>
constexpr int kWidePack = sizeof(uint4) / sizeof(T);

template <typename T>
int pack_size(int width, std::initializer_list<Rows> inputs) {
  const auto aligned = [](const Rows& rows) {
    return reinterpret_cast<uintptr_t>(rows.data) % sizeof(uint4) == 0 && rows.stride % kWidePack<T> == 0;
  };
  return width % kWidePack<T> == 0 && std::all_of(inputs.begin(), inputs.end(), aligned) ? kWidePack<T> : 1;
}

int threads_for(int num_packs) { return std::clamp(ceil_div(num_packs, kWarpSize), 1, +kMaxRowWarps) * kWarpSize; }

}  // namespace

void norm(Stream stream, const NormArgs& args) {
  with_element_type(args.shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int pack = pack_size<T>(args.shape.width, {args.hidden, args.residual, {args.weight, 0}, {args.bias, 0}});
    const LaunchShape shape{dim3(args.shape.num_rows), threads_for(args.shape.width / pack), kNormSharedBytes};
    launch("norm", pack == 1 ? &norm_kernel<T, 1> : &norm_kernel<T, kWidePack<T>>, shape, stream, args);
  });
}

void silu_mul(Stream stream, const SiluMulArgs& args) {
  with_element_type(args.shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int pack = pack_size<T>(args.shape.width, {args.gate, args.up});
    const int num_packs = args.shape.width / pack, num_threads = threads_for(num_packs);
    const LaunchShape shape{dim3(args.shape.num_rows, ceil_div(num_packs, num_threads)), num_threads};
    launch("silu_mul", pack == 1 ? &silu_mul_kernel<T, 1> : &silu_mul_kernel<T, kWidePack<T>>, shape, stream, args);
  });
}

}  // namespace hf_paged::cuda
