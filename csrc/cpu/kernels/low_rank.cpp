#include "cpu/kernels/low_rank.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

// A task of `shrink` unpacks this many rows, which is what a thread's panel holds.
constexpr int kShrinkRows = kPanelFeatures, kShrinkParts = kMaxBundleRows / kShrinkRows;
constexpr int kDotRows = kRegisters > 16 ? 4 : 2;
constexpr int64_t kTaskFeatures = 256;
constexpr uintptr_t kPrefetchBytes = 4 << 10;

// Ranks `first` to `first + kRankStep` of a term.
struct Ranks {
  const void* weights(int64_t width) const { return element_at(term->a, term->dtype, first * width); }

  const LowRank* term;
  int64_t first;
  float* shrunk;  // Of the step's first row.
};

// Ranks past the adapter's own get zeros. `upcoming` is the weights that this thread will read next.
template <class T, int kRows>
void shrink_tile(const float* rows, int64_t stride, int64_t width, Ranks ranks, const void* upcoming,
                 float* const* targets) {
  const LowRank& term = *ranks.term;
  const int64_t first = ranks.first;
  const T* weights[kRankStep];
  for (int k = 0; k < kRankStep; ++k) {
    weights[k] = static_cast<const T*>(term.a) + min(first + k, term.rank - 1) * width;
  }
  Floats sums[kRows][kRankStep] = {};
  const auto add = [&](int64_t i, int64_t count) __attribute__((always_inline)) {
    add_outer_product<float>(
        sums, [&](int row) __attribute__((always_inline)) { return load_some(rows + row * stride + i, count); },
        [&](int k) __attribute__((always_inline)) { return load_some(weights[k] + i, count); });
  };
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    HF_PAGED_UNROLL for (size_t byte = 0; byte < kRankStep * kLanes * sizeof(T); byte += kCacheLineBytes) {
      if (upcoming) prefetch(uintptr_t(upcoming) + i * kRankStep * sizeof(T) + byte);
    }
    add(i, kLanes);
  }
  if (i < width) add(i, width - i);
  HF_PAGED_UNROLL for (int row = 0; row < kRows; ++row) {
    HF_PAGED_UNROLL for (int k = 0; k < kRankStep; ++k) {
      targets[row][k] = first + k < term.rank ? sum_of(sums[row][k]) * term.scale : 0;
    }
  }
}

template <class T>
void shrink_rows(const float* rows, int64_t stride, int64_t num_rows, int64_t width, Ranks ranks, const void* upcoming,
                 float* const* targets) {
  int64_t row = 0;
  for (; row + kDotRows <= num_rows; row += kDotRows, upcoming = nullptr) {
    shrink_tile<T, kDotRows>(rows + row * stride, stride, width, ranks, upcoming, targets + row);
  }
  for (; row < num_rows; ++row, upcoming = nullptr) {
    shrink_tile<T, 1>(rows + row * stride, stride, width, ranks, upcoming, targets + row);
  }
}

// {a[first], b[first], a[first + 1], b[first + 1], ...}
HF_PAGED_INLINE Floats interleave(Floats a, Floats b, int first) {
#ifdef __clang__
  Floats mixed = {};
  HF_PAGED_UNROLL for (int i = 0; i < kLanes; ++i) mixed[i] = (i % 2 ? b : a)[first + i / 2];
  return mixed;
#else
  Words places = {};
  HF_PAGED_UNROLL for (int i = 0; i < kLanes; ++i) places[i] = first + i / 2 + i % 2 * kLanes;
  return __builtin_shuffle(a, b, places);
#endif
}

HF_PAGED_INLINE void transpose(Floats (&square)[kLanes]) {
  constexpr int kHalf = kLanes / 2;
  HF_PAGED_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Floats mixed[kLanes];
    HF_PAGED_UNROLL for (int i = 0; i < kLanes; ++i) {
      mixed[i] = interleave(square[i / 2], square[i / 2 + kHalf], i % 2 * kHalf);
    }
    HF_PAGED_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = mixed[i];
  }
}

// Rows that share an adapter: where their shrunk values are, and where their results go.
struct Addends {
  const int32_t* rows;
  int64_t num_rows;
  const float* shrunk;
  int64_t shrunk_stride;
  float* output;  // Of `first_row`.
  int64_t first_row, output_stride;
};

// One vector of features, of which `count` are real. A square of `b` is transposed once, and then serves all rows.
template <class T>
void add_strip(const LowRank& term, int64_t out_features, const int64_t* features, int64_t count, const Addends& to,
               bool looks_ahead) {
  const T *weights = static_cast<const T*>(term.b), *biases = static_cast<const T*>(term.bias);
  Floats start = {};
  if (biases) {
    T gathered[kLanes];
    for (int f = 0; f < kLanes; ++f) gathered[f] = biases[features[f]];
    start = load(gathered) * term.scale;
  }
  for (int64_t first = 0; first < term.rank; first += kLanes, start = Floats{}) {
    Floats square[kLanes];
    // A load may run on into the next feature's weights. Those lanes meet zeros, or are not used.
    HF_PAGED_UNROLL for (int f = 0; f < kLanes; ++f) {
      const int64_t place = features[f] * term.rank + first;
      if (looks_ahead) prefetch(uintptr_t(weights + place) + kPrefetchBytes);
      square[f] = load_some(weights + place, out_features * term.rank - place);
    }
    transpose(square);
    const int64_t num_ranks = term.rank - first;
    for (int64_t i = 0; i < to.num_rows; ++i) {
      const float* shrunk = to.shrunk + to.rows[i] * to.shrunk_stride + first;
      float* output = to.output + (to.rows[i] - to.first_row) * to.output_stride;
      Floats sums[2] = {start, {}};
      HF_PAGED_UNROLL for (int k = 0; k < kLanes; ++k) {
        if (k % kRankStep == 0 && k >= num_ranks) break;
        sums[k % 2] = mul_add(splat(shrunk[k]), square[k], sums[k % 2]);
      }
      store_some(output, load_some(output, count) + (sums[0] + sums[1]), count);
    }
  }
}

// The block's features go to consecutive columns of the output.
void add_terms(LowRanks terms, int64_t out_features, const Block& block, Addends to) {
  const int64_t num_columns = block.num_runs * block.run_length;
  int64_t run_start = block.feature, offset = 0;
  for (int64_t column = 0; column < num_columns; column += kLanes, to.output += kLanes) {
    const int64_t count = min(kLanes, num_columns - column);
    int64_t features[kLanes];
    for (int f = 0; f < kLanes; ++f) {
      features[f] = f < count ? run_start + offset : block.feature;
      if (++offset == block.run_length) run_start += block.run_stride, offset = 0;
    }
    Addends own = to;
    for (const LowRank* term = terms.first; term != terms.end; ++term) {
      with_type(term->dtype, [&](auto type) {
        add_strip<decltype(type)>(*term, out_features, features, count, own, block.num_runs == 1);
      });
      own.shrunk += round_up(term->rank, kRankStep);
    }
  }
}

}  // namespace

bool LayerAdapters::any(int first_site, int num_sites) const {
  for (int64_t i = 0; i < plan_.num_bundles; ++i) {
    for (int site = first_site; site < first_site + num_sites; ++site) {
      if (const LowRanks own = terms(plan_.bundles[i], site); own.first != own.end) return true;
    }
  }
  return false;
}

void LayerAdapters::shrink(Worker& worker, int num_threads, const PackedRows& input, int64_t width, int first_site,
                           int num_sites, const MatmulSpace& space) const {
  if (!any(first_site, num_sites)) return;
  // A bundle is cut up by rows. If that leaves threads idle, it is cut up by ranks too.
  const int64_t rank_parts = ceil_div(num_threads, ceil_div(input.num_rows, kShrinkRows));
  const int64_t row_parts = min(kShrinkParts, ceil_div(input.num_rows, kShrinkRows));
  worker.for_each(plan_.num_bundles * row_parts * rank_parts, [&](int64_t task) {
    const AdapterBundle& bundle = plan_.bundles[task / rank_parts / row_parts];
    const int64_t first_row = task / rank_parts % row_parts * kShrinkRows;
    const int64_t num_rows = min(kShrinkRows, bundle.num_rows - first_row);
    if (num_rows <= 0) return;
    const int32_t* rows = bundle.rows + first_row;
    for (int64_t i = 0; i < num_rows; ++i) input.get(rows[i], space.panel + i * input.width);
    const auto finish = [&](Ranks ranks, const void* upcoming) {
      float* targets[kShrinkRows];
      for (int64_t i = 0; i < num_rows; ++i) targets[i] = ranks.shrunk + rows[i] * shrunk_.stride;
      with_type(ranks.term->dtype, [&](auto type) {
        shrink_rows<decltype(type)>(space.panel, input.width, num_rows, width, ranks, upcoming, targets);
      });
    };
    Ranks pending = {};  // It waits until the next are known, so that it can fetch their weights.
    int64_t tile = 0;
    for (int site = first_site; site < first_site + num_sites; ++site) {
      const LowRanks own = terms(bundle, site);
      float* shrunk = shrunk_for(site);
      for (const LowRank* term = own.first; term != own.end; ++term) {
        for (int64_t first = 0; first < term->rank; first += kRankStep, shrunk += kRankStep) {
          if (tile++ % rank_parts != task % rank_parts) continue;
          const Ranks next{term, first, shrunk};
          if (pending.term) finish(pending, next.weights(width));
          pending = next;
        }
      }
    }
    if (pending.term) finish(pending, nullptr);
  });
}

void LayerAdapters::add_all(Worker& worker, int first_site, int num_sites, const Linear* linears, Rows output) const {
  if (!any(first_site, num_sites)) return;
  int64_t tasks_per_bundle = 0;
  for (int i = 0; i < num_sites; ++i) tasks_per_bundle += ceil_div(linears[i].out_features, kTaskFeatures);
  worker.for_each(plan_.num_bundles * tasks_per_bundle, [&](int64_t task) {
    const AdapterBundle& bundle = plan_.bundles[task / tasks_per_bundle];
    int64_t feature = task % tasks_per_bundle * kTaskFeatures, column = 0;
    int i = 0;
    for (; feature >= linears[i].out_features; ++i) {
      feature -= round_up(linears[i].out_features, kTaskFeatures);
      column += linears[i].out_features;
    }
    const int64_t out_features = linears[i].out_features;
    float* target = static_cast<float*>(row_at(output, 0, column + feature));
    add_terms(terms(bundle, first_site + i), out_features,
              {0, 0, feature, min(kTaskFeatures, out_features - feature), 1, 0},
              {bundle.rows, bundle.num_rows, shrunk_for(first_site + i), shrunk_.stride, target, 0, output.stride});
  });
}

void LayerAdapters::prefetch_block(int site, const Block& block) const {
  for (int64_t i = 0; block.num_runs > 1 && i < plan_.num_bundles; ++i) {
    const LowRanks own = terms(plan_.bundles[i], site);
    for (const LowRank* term = own.first; term != own.end; ++term) {
      const auto at = [&](int64_t feature) {
        return uintptr_t(element_at(term->b, term->dtype, feature * term->rank));
      };
      for (int64_t run = 0, feature = block.feature; run < block.num_runs; ++run, feature += block.run_stride) {
        for (uintptr_t line = at(feature); line < at(feature + block.run_length); line += kCacheLineBytes)
          prefetch(line);
      }
    }
  }
}

void LayerAdapters::add_block(int site, int64_t out_features, const Block& block, Sums sums) const {
  for (int64_t i = 0; i < plan_.num_bundles; ++i) {
    const AdapterBundle& bundle = plan_.bundles[i];
    const int32_t *first = bundle.rows, *end = first + bundle.num_rows;
    if (*first >= block.row + block.num_rows || end[-1] < block.row) continue;
    while (*first < block.row) ++first;
    while (end != first && end[-1] >= block.row + block.num_rows) --end;
    add_terms(terms(bundle, site), out_features, block,
              {first, end - first, shrunk_for(site), shrunk_.stride, sums.data, block.row, sums.stride});
  }
}

}  // namespace hf_paged::HF_PAGED_ISA
