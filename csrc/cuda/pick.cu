// Launches the choice of tokens. Only the vocabulary sets a thread block's size, so a row's sums never depend on its
// batch.
#include "cuda/kernels/pick.cuh"
#include "cuda/launch.cuh"

namespace hf_paged::cuda {

void pick(Stream stream, const PickArgs& args) {
  int num_threads = kWarpSize;
  while (num_threads < kMaxPickThreads && num_threads * 2 * kRunLength < args.vocab_size) num_threads *= 2;
  launch("pick", &pick_kernel, {dim3(args.num_rows), num_threads, pick_shared_bytes(num_threads)}, stream, args);
}

}  // namespace hf_paged::cuda
