#include "cpu/kernels/quantized_matmul.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

// A group of a panel takes half of the registers.
constexpr int kVectors = kRegisters / 16, kFeatures = kVectors * kLanes;
constexpr int kSteps = kGroupColumns / 4;  // A lane multiplies four columns at a time.
constexpr int kScalesAtOnce = 8;
static_assert(kGroupColumns % kFeatures == 0 && kFeatures <= kPanelFeatures * sizeof(float));

enum class Scaling { by_row, by_group, with_zeros };

typedef Words PanelGroup[kVectors][kSteps];
typedef Floats PanelLanes[kVectors];

// Up to kFeatures consecutive rows of the weights.
struct QuantizedPanel {
  const uint8_t* codes;  // All kFeatures rows can be read.
  int64_t stride, feature, num_features;
  Upcoming upcoming;
};

#if defined(HF_PAGED_BYTE_DOT) && defined(__aarch64__)
constexpr bool kWantsSignedBytes = true;
#else
constexpr bool kWantsSignedBytes = false;
#endif

// For each line that it reads it fetches one of the next panel, whose two halves each come in the order of memory.
template <int kBits>
HF_PAGED_INLINE void load_group(const uint8_t* codes, int64_t stride, uint32_t flipped_bits, uintptr_t& upcoming,
                                PanelGroup& weights) {
  HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v, codes += kLanes * stride) {
    HF_PAGED_UNROLL for (int half = 0; half < kBits / 4; ++half) {
      constexpr int kHalfOfRead = 16 * kLanes / 2;
      HF_PAGED_UNROLL for (int i = 0; i < kHalfOfRead; i += kCacheLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(upcoming + i));
        __builtin_prefetch(reinterpret_cast<const void*>(upcoming + i + kFeatures / 2 * stride));
      }
      upcoming += kHalfOfRead;
      asm volatile("" ::: "memory");  // In one burst, the fetches would wait for buffers and hold up the arithmetic.
      Words columns[4];
      load_columns(codes + 16 * half, stride, columns);
      HF_PAGED_UNROLL for (int i = 0; i < 4; ++i) {
        if constexpr (kBits == 8) {
          weights[v][4 * half + i] = columns[i] ^ flipped_bits;
        } else {
          weights[v][2 * i] = columns[i] & 0x0f0f0f0f;
          weights[v][2 * i + 1] = columns[i] >> 4 & 0x0f0f0f0f;
        }
      }
    }
  }
}

// The exact products of one row's group with each feature's.
template <int kBits>
HF_PAGED_INLINE void multiply_group(const PanelGroup& weights, const RoundedGroup& row, Ints (&sums)[kVectors]) {
  HF_PAGED_UNROLL for (Ints& sum : sums) sum = Ints{} + (kWantsSignedBytes && kBits == 8 ? 0 : row.offset);
  [[maybe_unused]] Halves halves[kVectors] = {};
  HF_PAGED_UNROLL for (int step = 0; step < kSteps; ++step) {
    const Words four = Words{} + read<uint32_t>(row.values + 4 * step);
    HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) {
#ifdef HF_PAGED_BYTE_DOT
      sums[v] = dot_bytes(weights[v][step], four, sums[v]);
#else
      // Sixteen products with 4-bit codes still fit in 16 bits.
      if constexpr (kBits == 4) halves[v] = in_register(halves[v] + multiply_pairs(weights[v][step], four));
      if constexpr (kBits == 8) sums[v] = in_register(sums[v] + add_halves(multiply_pairs(weights[v][step], four)));
#endif
    }
  }
#ifndef HF_PAGED_BYTE_DOT
  HF_PAGED_UNROLL for (int v = 0; kBits == 4 && v < kVectors; ++v) sums[v] += add_halves(halves[v]);
#endif
}

// Each lane's low or high half as a float. A float16's bits, moved into place, are its value over 2^112.
HF_PAGED_INLINE Floats widen_half(Words pairs, bool high, Dtype dtype) {
  const Words bits = high ? pairs & 0xffff0000 : pairs << 16;
  if (dtype == Dtype::bfloat16) return Floats(bits);
  return Floats((bits & 0x80000000) | (bits & 0x7fff0000) >> 3) * 0x1p112f;
}

// The panel's scales for kScalesAtOnce groups from `first` on, as far as there are any.
template <class T>
void load_scales(const Quantization& weights, const QuantizedPanel& panel, int64_t first,
                 PanelLanes (&scales)[kScalesAtOnce]) {
  const T* source = static_cast<const T*>(weights.scales) + panel.feature * weights.scale_stride + first;
  const Dtype dtype = weights.scale_dtype;
  int64_t stride = weights.scale_stride;
  T padded[kFeatures][kScalesAtOnce];
  if (panel.num_features < kFeatures || weights.num_groups < kScalesAtOnce) {
    __builtin_memset(padded, 0, sizeof padded);
    for (int64_t group = 0; group < min(weights.num_groups, kScalesAtOnce); ++group) {
      for (int64_t f = 0; f < panel.num_features; ++f) padded[f][group] = source[f * stride + group];
    }
    source = padded[0], stride = kScalesAtOnce;
  }
  HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v, source += kLanes * stride) {
    HF_PAGED_UNROLL for (int group = 0; group < kScalesAtOnce; group += 16 / sizeof(T)) {
      Words columns[4];
      load_columns(reinterpret_cast<const uint8_t*>(source + group), stride * sizeof(T), columns);
      HF_PAGED_UNROLL for (int i = 0; i < int(16 / sizeof(T)); ++i) {
        scales[group + i][v] = sizeof(T) == 4 ? Floats(columns[i % 4]) : widen_half(columns[i / 2], i % 2, dtype);
      }
    }
  }
}

// The scales and zeros of a panel's groups, in their order.
class GroupScales {
 public:
  GroupScales(const Quantization& weights, const QuantizedPanel& panel) : weights_(weights), panel_(panel) {}

  const PanelLanes& scales_of(int64_t group) {
    if (group >= first_ + kScalesAtOnce) {
      // The last ones overlap those before, so that nothing past a row's end is read.
      first_ = max(0, min(group, weights_.num_groups - kScalesAtOnce));
      with_type(weights_.scale_dtype, [&](auto type) { load_scales<decltype(type)>(weights_, panel_, first_, some_); });
    }
    return some_[group - first_];
  }

  void load_negated_zeros(int64_t group, PanelLanes& zeros) const {
    int8_t column[kFeatures] = {};
    const int8_t* source = weights_.zeros + panel_.feature * weights_.scale_stride + group;
    for (int64_t f = 0; f < panel_.num_features; ++f) column[f] = source[f * weights_.scale_stride];
    HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) zeros[v] = -load(column + v * kLanes);
  }

 private:
  const Quantization& weights_;
  const QuantizedPanel& panel_;
  int64_t first_ = -kScalesAtOnce;
  PanelLanes some_[kScalesAtOnce];
};

// Adds to each row's `totals`. With Scaling::by_row they still lack the weights' scales.
template <int kBits, Scaling kScaling>
void multiply_panel(const PackedRows& input, const Block& block, const Linear& linear, const QuantizedPanel& panel,
                    PanelLanes* totals) {
  constexpr int kGroupBytes = kGroupColumns * kBits / 8;
  const Quantization& quantization = linear.quantization;
  const int64_t num_groups = linear.in_features / kGroupColumns, per_scale = num_groups / quantization.num_groups;
  const int64_t num_rows = block.num_rows, stride = panel.stride, scale_bytes = bytes_of(quantization.scale_dtype);
  const uint32_t flipped_bits = quantization.is_signed == kWantsSignedBytes ? 0 : 0x80808080;
  const uint8_t* codes = panel.codes;
  uintptr_t next_codes = uintptr_t(panel.upcoming.weights), next_scales = uintptr_t(panel.upcoming.scales);
  GroupScales all_scales(quantization, panel);
  PanelLanes scales = {}, zeros = {};

  for (int64_t group = 0, scale_group = 0; group < num_groups; ++scale_group) {
    if constexpr (kScaling != Scaling::by_row) {
      const PanelLanes& own = all_scales.scales_of(scale_group);
      HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) scales[v] = own[v];
      prefetch(next_scales);
      prefetch((next_scales += kFeatures * scale_bytes) - 1);
    }
    if constexpr (kScaling == Scaling::with_zeros) all_scales.load_negated_zeros(scale_group, zeros);
    for (const int64_t end = group + per_scale; group < end; ++group, codes += kGroupBytes) {
      PanelGroup weights;
      load_group<kBits>(codes, stride, flipped_bits, next_codes, weights);
      const RoundedGroup* row = input.rounded(group) + block.row;
      for (PanelLanes* total = totals; total != totals + num_rows; ++total, ++row) {
        Ints sums[kVectors];
        multiply_group<kBits>(weights, *row, sums);
        HF_PAGED_UNROLL for (int v = 0; v < kVectors; ++v) {
          Floats sum = __builtin_convertvector(sums[v], Floats), scale = splat(row->scale);
          if constexpr (kScaling == Scaling::with_zeros) sum = mul_add(zeros[v], splat(row->sum), sum);
          if constexpr (kScaling != Scaling::by_row) scale *= scales[v];
          (*total)[v] = mul_add(sum, scale, (*total)[v]);
        }
      }
    }
  }
}

// One number for each of the panel's features.
void load_lanes(const void* all, Dtype dtype, const QuantizedPanel& panel, PanelLanes& lanes) {
  widen(element_at(all, dtype, panel.feature), dtype, reinterpret_cast<float*>(lanes), panel.num_features);
}

template <int kBits, Scaling kScaling>
void multiply_block(const PackedRows& input, const Linear& linear, const Block& block, Sums output, Upcoming upcoming,
                    const MatmulSpace& space) {
  const int64_t row_bytes = linear.in_features * kBits / 8;
  for (int64_t i = 0; i < block.run_length; i += kFeatures) {
    const int64_t feature = block.feature + i, count = min(kFeatures, block.run_length - i);
    QuantizedPanel panel{static_cast<const uint8_t*>(weights_at(linear, feature).weights), linear.stride, feature,
                         count, i + kFeatures < block.run_length ? weights_at(linear, feature + kFeatures) : upcoming};
    if (count < kFeatures) {
      uint8_t* padded = reinterpret_cast<uint8_t*>(space.panel);
      __builtin_memset(padded, 0, kFeatures * row_bytes);
      for (int64_t f = 0; f < count; ++f) {
        __builtin_memcpy(padded + f * row_bytes, panel.codes + f * panel.stride, row_bytes);
      }
      panel.codes = padded, panel.stride = row_bytes;
    }
    PanelLanes totals[kMaxQuantizedRows], scales = {}, bias = {};
    if (kScaling == Scaling::by_row) {
      prefetch(uintptr_t(panel.upcoming.scales));
      load_lanes(linear.quantization.scales, linear.quantization.scale_dtype, panel, scales);
    }
    if (linear.bias) load_lanes(linear.bias, linear.dtype, panel, bias);
    __builtin_memset(totals, 0, block.num_rows * sizeof(PanelLanes));
    multiply_panel<kBits, kScaling>(input, block, linear, panel, totals);
    for (int64_t row = 0; row < block.num_rows; ++row) {
      for (int64_t v = 0, left = count; left > 0; ++v, left -= kLanes) {
        float* place = output.data + row * output.stride + i + v * kLanes;
        const Floats total = (kScaling == Scaling::by_row ? totals[row][v] * scales[v] : totals[row][v]) + bias[v];
        store_some(place, output.accumulate ? total + load_some(place, left) : total, left);
      }
    }
  }
}

template <int kBits>
auto kernel_for(const Quantization& weights) {
  if (weights.zeros) return multiply_block<kBits, Scaling::with_zeros>;
  const bool is_by_row = weights.num_groups == 1 && weights.scale_stride == 1;
  return is_by_row ? multiply_block<kBits, Scaling::by_row> : multiply_block<kBits, Scaling::by_group>;
}

}  // namespace

#ifdef HF_PAGED_BYTE_DOT
#define multiply_quantized multiply_quantized_with_dot
#endif

void multiply_quantized(const PackedRows& input, const Linear& linear, const Block& block, Sums output,
                        Upcoming upcoming, const MatmulSpace& space) {
  const Quantization& weights = linear.quantization;
  (weights.bits == 8 ? kernel_for<8>(weights) : kernel_for<4>(weights))(input, linear, block, output, upcoming, space);
}

}  // namespace hf_paged::HF_PAGED_ISA
