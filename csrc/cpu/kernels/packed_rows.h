// Activations, arranged for the matmul.
//
// A quad is 16 bytes of one row: four floats, or eight bfloat16 where the processor multiplies those directly. A vector
// holds the same quad of kQuads rows, so that one quad of weights, repeated, multiplies them all. Rows come in tiles of
// up to kTileVectors vectors, and a tile is stored in the order in which it is read: [quad][row].
//
// Quantized weights read another form of the same rows, which is stored as [group][row].
#pragma once

#include "cpu/kernels/rounded_rows.h"

namespace hf_paged::HF_PAGED_ISA {

// With AVX2, a tall tile shares each conversion of a weight between more rows.
constexpr int kTileVectors = kLanes == 8 ? 6 : 3;
constexpr int kTileRows = kTileVectors * kQuads;
constexpr int kStepColumns = 8;

// Which forms of some rows will be read. Quantized linears that share their input have equally many bits.
struct Forms {
  Forms() = default;
  Forms(const Linear& reader) { include(reader); }
  void include(const Linear& reader) {
    floats |= reader.weight && !reader.quantization.bits;
    bits = max(bits, reader.quantization.bits);
  }

  bool floats = false;
  int bits = 0;  // Of the weights that the rounded form is for, or 0 if there is none.
};

class PackedRows {
 public:
  PackedRows(Scratch&, int64_t num_rows, int64_t num_columns, Dtype weight_dtype, Forms);

  // The same memory, in some of the forms that it was made for.
  PackedRows only(Forms) const;

  // The same memory, arranged for no more rows and columns than it was made for. A matrix that starts at `first_row`,
  // a multiple of kQuads, leaves room before it for others of its width.
  PackedRows part(int64_t num_rows, int64_t num_columns, int64_t first_row = 0) const;

  // Stores columns [column, column + count) of a row. `column` is a multiple of 8, and so is `count` unless it ends the
  // row. For the rounded form both are multiples of kGroupColumns.
  void put(int64_t row, int64_t column, const float* values, int64_t count) const;

  // Reads a row's floats back: all `width` columns.
  void get(int64_t row, float* values) const;

  // `row` is the tile's first.
  const Quad* tile(int64_t row) const { return data_ + row * num_quads; }
  int tile_vectors(int64_t row) const { return min(kTileVectors, ceil_div(num_rows - row, kQuads)); }
  const RoundedGroup* rounded(int64_t group) const { return rounded_ + group * num_rows; }

  int64_t num_rows;
  int64_t width, num_quads;  // Padded with zeros to whole steps.

 private:
  template <class Operand>
  void put_as(int64_t row, int64_t column, const float* values, int64_t count) const;

  void set_width(int64_t num_columns);

  bool paired_;
  Forms forms_;
  Quad* data_;
  RoundedGroup* rounded_;
};

}  // namespace hf_paged::HF_PAGED_ISA
