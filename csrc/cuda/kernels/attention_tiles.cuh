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

// Which of a tile's keys a thread brings in, and where they lie.
template <typename Stored>
class TileCursor {
 public:
  __device__ __forceinline__ TileCursor(const Cache& cache, const Work& work)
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

 protected:
  static constexpr int kThreadFeatures = 8;  // 16 bytes in the tile.
  static constexpr int kRowThreads = 8;
  static constexpr int kPassRows = kAttentionThreads / kRowThreads;
  static constexpr int kPasses = kTileKeys / kPassRows;

  __device__ __forceinline__ static int tile_row(int pass) { return pass * kPassRows + threadIdx.x / kRowThreads; }

  __host__ __device__ static constexpr int num_parts(int head_dim) {
    return ceil_div(head_dim, kRowThreads * kThreadFeatures);
  }

  __device__ __forceinline__ static int first_feature(int part) {
    return (part * kRowThreads + threadIdx.x % kRowThreads) * kThreadFeatures;
  }

  CachedHead<Stored> cached_;
  const int32_t* table_;
  int block_bits_, key_end_, first_key_;
  int blocks_[kPasses];
};

// Each `finish` waits for this thread's share only; a barrier must follow. An unused slot becomes zeros: it may hold
// NaN, which a weight of zero would not hide.
template <typename T, typename Stored, int kKeyDim, int kValueDim>
class TileLoader : public TileCursor<T> {
 public:
  using Tiles = KvTiles<T, kKeyDim, kValueDim>;
  using Cursor = TileCursor<T>;
  using Cursor::Cursor;

  __device__ __forceinline__ void start_keys(Tiles& tiles) const {
    if (this->first_key_ < this->key_end_) start<0, kKeyDim>(tiles.keys);
  }

  __device__ __forceinline__ void start_values(Tiles& tiles) const {
    if (this->first_key_ < this->key_end_) start<kKeyDim, kValueDim>(tiles.values);
  }

  __device__ __forceinline__ void finish_keys(Tiles&) const { wait(); }
  __device__ __forceinline__ void finish_values(Tiles&) const { wait(); }

 private:
  // Copies the `kHeadDim` features that lie `kOffset` after the start of each key.
  template <int kOffset, int kHeadDim>
  __device__ __forceinline__ void start(TileRow<T, kHeadDim>* tile) const {
#pragma unroll
    for (int pass = 0; pass < Cursor::kPasses; ++pass) {
      const int row = Cursor::tile_row(pass), position = this->first_key_ + row;
      const T* source = this->cached_.key(this->blocks_[pass], position) + kOffset;
#pragma unroll
      for (int part = 0; part < Cursor::num_parts(kHeadDim); ++part) {
        const int feature = Cursor::first_feature(part);
        if (feature < kHeadDim) copy_word(&tile[row][feature], source + feature, position < this->key_end_);
      }
    }
  }

  __device__ __forceinline__ static void copy_word(T* target, const T* source, bool used) {
    using Word = Pack<T, Cursor::kThreadFeatures>;
    if (ptx::has_sm80()) {
      ptx::cp_async(target, source, used ? sizeof(Word) : 0);
    } else {
      (used ? Word::load_input(source) : Word{}).store(target);
    }
  }

  __device__ __forceinline__ static void wait() {
    if (ptx::has_sm80()) ptx::cp_async_wait_all();
  }
};

// The codes of an int8 cache pass through registers. Keys and values are loaded together, which keeps as many bytes on
// their way as a 16-bit cache does; sm_75 lacks the registers for that. Blocks must have several tokens, or the codes
// are not aligned.
template <typename T, int kKeyDim, int kValueDim>
class TileLoader<T, int8_t, kKeyDim, kValueDim> : public TileCursor<int8_t> {
 public:
  using Tiles = KvTiles<T, kKeyDim, kValueDim>;
  using TileCursor::TileCursor;

  __device__ __forceinline__ void start_keys(Tiles&) { load(0, ptx::has_sm80() ? kKeyParts + kValueParts : kKeyParts); }

  __device__ __forceinline__ void start_values(Tiles&) {
    if (!ptx::has_sm80()) load(kKeyParts, kKeyParts + kValueParts);
  }

  __device__ __forceinline__ void finish_keys(Tiles& tiles) const { expand<0, kKeyDim>(tiles.keys); }
  __device__ __forceinline__ void finish_values(Tiles& tiles) const { expand<kKeyParts, kValueDim>(tiles.values); }

 private:
  using Scales = Pack<__nv_bfloat16, 2>;
  static_assert(kKeyDim % 64 == 0 && kValueDim % 64 == 0, "every thread of a row has features in every part");
  static constexpr int kKeyParts = num_parts(kKeyDim), kValueParts = num_parts(kValueDim);

  __device__ __forceinline__ void load(int first_part, int end_part) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int block = blocks_[pass], position = first_key_ + tile_row(pass);
      const bool is_used = position < key_end_;
      if (first_part == 0) scales_[pass] = is_used ? Scales::load_input(cached_.scales(block, position)) : Scales{};
      const int8_t* key = cached_.key(block, position);
#pragma unroll
      for (int part = first_part; part < end_part; ++part) {
        codes_[pass][part] = is_used ? Codes<8>::load_input(key + first_feature(part)) : Codes<8>{};
      }
    }
  }

  template <int kFirstPart, int kHeadDim>
  __device__ __forceinline__ void expand(TileRow<T, kHeadDim>* tile) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      float scales[2];
      scales_[pass].to_floats(scales);
#pragma unroll
      for (int part = 0; part < num_parts(kHeadDim); ++part) {
        float features[kCodePack];
        codes_[pass][kFirstPart + part].to_floats(features, 0, true, 0, scales[kFirstPart > 0]);
        store_floats(&tile[tile_row(pass)][first_feature(part)], features);
      }
    }
  }

  Codes<8> codes_[kPasses][kKeyParts + kValueParts];
  Scales scales_[kPasses];
};

}  // namespace hf_paged::cuda
