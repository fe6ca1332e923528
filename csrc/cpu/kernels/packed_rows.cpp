#include "cpu/kernels/packed_rows.h"

namespace hf_paged::HF_PAGED_ISA {

PackedRows::PackedRows(Scratch& scratch, int64_t num_rows, int64_t num_columns, Dtype weight_dtype, Forms forms)
    : num_rows(num_rows), paired_(weight_dtype == Dtype::bfloat16 && Product<BFloat16>::kPaired), forms_(forms) {
  set_width(num_columns);
  data_ = static_cast<Quad*>(scratch.take(forms.floats ? round_up(num_rows, kQuads) * num_quads * sizeof(Quad) : 0));
  rounded_ = static_cast<RoundedGroup*>(
      scratch.take(forms.bits ? num_rows * (width / kGroupColumns) * sizeof(RoundedGroup) : 0));
}

PackedRows PackedRows::only(Forms forms) const {
  PackedRows fewer = *this;
  fewer.forms_ = forms;
  return fewer;
}

PackedRows PackedRows::part(int64_t num_rows, int64_t num_columns, int64_t first_row) const {
  PackedRows smaller = *this;
  smaller.num_rows = num_rows;
  smaller.set_width(num_columns);
  if (forms_.floats) smaller.data_ += first_row * smaller.num_quads;
  if (forms_.bits) smaller.rounded_ += first_row * (smaller.width / kGroupColumns);
  return smaller;
}

void PackedRows::set_width(int64_t num_columns) {
  width = round_up(num_columns, kStepColumns);
  num_quads = width / (paired_ ? 8 : 4);
}

template <class Operand>
void PackedRows::put_as(int64_t row, int64_t column, const float* values, int64_t count) const {
  constexpr int kQuadElements = sizeof(Quad) / sizeof(Operand);
  const int64_t place = row % kTileRows, stride = tile_vectors(row - place) * kQuads;
  Quad* const first = data_ + (row - place) * num_quads + column / kQuadElements * stride + place;
  Quad* target = first;
  const int64_t padded_count = round_up(count, kStepColumns);
  for (int64_t i = 0; i < padded_count; i += kLanes) {
    Operand operands[kLanes];
    store(operands, i < count ? load_some(values + i, count - i) : Floats{});
    HF_PAGED_UNROLL for (int lane = 0; lane < kLanes; lane += kQuadElements) {
      if (i + lane >= padded_count) break;
      *target = read<Quad>(operands + lane);
      target += stride;
    }
  }
  if (row + 1 < num_rows) return;
  // The lanes past the last row reach no result, but stale bits there could be subnormal, and slow.
  for (int64_t spare = 1; place + spare < stride; ++spare) {
    for (Quad* quad = first; quad != target; quad += stride) quad[spare] = Quad{};
  }
}

void PackedRows::put(int64_t row, int64_t column, const float* values, int64_t count) const {
  for (int64_t i = 0; forms_.bits && i < count; i += kGroupColumns) {
    round_group(values + i, forms_.bits, rounded_[(column + i) / kGroupColumns * num_rows + row]);
  }
  if (!forms_.floats) return;
  if (paired_) return put_as<Product<BFloat16>::Operand>(row, column, values, count);
  put_as<float>(row, column, values, count);
}

void PackedRows::get(int64_t row, float* values) const {
  const int64_t place = row % kTileRows, stride = tile_vectors(row - place) * kQuads;
  const Quad* source = tile(row - place) + place;
  if (!paired_) {
    for (int64_t i = 0; i < num_quads; ++i) write(values + 4 * i, source[i * stride]);
    return;
  }
  for (int64_t i = 0; i < 2 * num_quads; ++i) {
    const Floats wide = repeat_quad(reinterpret_cast<const BFloat16*>(source + i / 2 * stride), i % 2);
    write(values + 4 * i, read<Quad>(&wide));
  }
}

}  // namespace hf_paged::HF_PAGED_ISA
