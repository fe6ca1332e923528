// Brings `kTileKeys` keys or values at a time from their blocks into shared memory, for the tensor cores.
#pragma once

#include "cuda/instructions.cuh"
#include "cuda/kernels/attention_work.cuh"

namespace hf_paged::cuda {

// 16 spare bytes put the eight rows of an ldmatrix in different banks.
template <typename T, int kHeadDim>
using TileRow = T[kHeadDim + 8];

template <typename T, int kKeyDim, int kValueDim>
struct KvTiles {
  TileRow<T, kKeyDim> keys[kTileKeys];
  TileRow<T, kValueDim> values[kTileKeys];
};

template <typename T, int kKeyDim, int kValueDim>
class TileLoader {
 public:
  using Tiles = KvTiles<T, kKeyDim, kValueDim>;

  __device__ __forceinline__ TileLoader(const Cache& cache, const Work& work)
      : cached_(cache, blockIdx.y), table_(work.table), block_bits_(cache.block_bits), key_end_(work.key_end) {}

  // Looks up the blocks of the tile that starts at `first_key`. Call it early: the copies cannot start without them.
  __device__ __forceinline__ void seek(int first_key) {
    first_key_ = first_key;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int position = first_key + tile_row(pass);
      blocks_[pass] = position < key_end_ ? __ldg(table_ + (position >> block_bits_)) : 0;
    }
  }

  __device__ __forceinline__ void start_keys(Tiles& tiles) const { start<0, kKeyDim>(tiles.keys); }
  __device__ __forceinline__ void start_values(Tiles& tiles) const { start<kKeyDim, kValueDim>(tiles.values); }

  // Waits for this thread's share only; a barrier must follow.
  __device__ __forceinline__ void wait() const {
    if (ptx::has_sm80()) ptx::cp_async_wait_all();
  }

 private:
  static constexpr int kWordFeatures = sizeof(uint4) / sizeof(T);
  static constexpr int kRowThreads = 8;  // Together they read 128 contiguous bytes.
  static constexpr int kPassRows = kAttentionThreads / kRowThreads;
  static constexpr int kPasses = kTileKeys / kPassRows;

  __device__ __forceinline__ static int tile_row(int pass) { return pass * kPassRows + threadIdx.x / kRowThreads; }

  // Copies the `kHeadDim` features that lie `kOffset` after the start of each key.
  template <int kOffset, int kHeadDim>
  __device__ __forceinline__ void start(TileRow<T, kHeadDim>* tile) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = tile_row(pass), position = first_key_ + row;
      const T* source = cached_.key(blocks_[pass], position) + kOffset;
#pragma unroll
      for (int first = 0; first < kHeadDim; first += kRowThreads * kWordFeatures) {
        const int feature = first + threadIdx.x % kRowThreads * kWordFeatures;
        if (feature < kHeadDim) copy_word(&tile[row][feature], source + feature, position < key_end_);
      }
    }
  }

  // An unused slot becomes zeros: it may hold NaN, which a weight of zero would not hide.
  __device__ __forceinline__ static void copy_word(T* target, const T* source, bool used) {
    using Word = Pack<T, kWordFeatures>;
    if (ptx::has_sm80()) {
      ptx::cp_async(target, source, used ? sizeof(Word) : 0);
    } else {
      (used ? Word::load_input(source) : Word{}).store(target);
    }
  }

  CachedHead<T> cached_;
  const int32_t* table_;
  int block_bits_, key_end_, first_key_;
  int blocks_[kPasses];
};

}  // namespace hf_paged::cuda
