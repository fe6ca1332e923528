// From a row of logits to its token, as `choose` in hf_paged/decoding/choice.py defines it, with no sort.
#pragma once

#include "cuda/kernels/pick_edits.cuh"
#include "cuda/kernels/pick_tokens.cuh"
#include "cuda/pick.h"

namespace hf_paged::cuda {

// Weights are at most 1, and are summed as multiples of 2^-40. A search takes them as shares of 2^31.
constexpr float kWeightUnits = 0x1p40f, kShareUnits = 0x1p31f;
// A search's first histogram spans the 16 octaves below the widest gap. Even in a flat distribution, the tokens of one
// bin then fit in the list.
constexpr int kFirstGapBits = 23 + 4;

__device__ __forceinline__ uint64_t in_units(float weight) { return __float2ull_rn(weight * kWeightUnits); }

// What a thread learns in the first pass.
struct OwnShare {
  float best = -INFINITY;  // NaN is the best of all.
  int best_run = -1;       // The first that has it.
  float weight = 0;        // Of all its tokens, if the best one's is 1.
};

__device__ __forceinline__ OwnShare first_pass(const LogitsRow& row, float scale, bool needs_weight) {
  OwnShare own;
  row.each_run([&](int start, const float (&values)[kRunLength]) {
    float best = own.best;
    bool has_nan = false;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) best = fmaxf(best, values[i]), has_nan |= values[i] != values[i];
    if (needs_weight && best > -INFINITY) {
      float weight = 0;
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) weight += exp2f((values[i] - best) * scale);
      own.weight = own.weight * exp2f((own.best - best) * scale) + weight;
    }
    if (own.best == own.best && (has_nan || best > own.best || own.best_run < 0)) {
      own.best = has_nan ? NAN : best;
      own.best_run = start;
    }
  });
  return own;
}

__device__ __forceinline__ float warp_best(float value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, value, distance);
    if (other > value || other != other) value = other;
  }
  return value;
}

// The lowest id that has the row's best logit.
__device__ __forceinline__ int find_best(const LogitsRow& row, const OwnShare& own, float best) {
  const auto is_best = [&](float logit) { return logit == best || logit != logit; };
  if (own.best_run >= 0 && is_best(own.best)) {
    float values[kRunLength];
    row.load_run(own.best_run, values);
    int first = 0;
#pragma unroll
    for (int i = kRunLength - 1; i >= 0; --i) first = is_best(values[i]) ? row.offset(i) : first;
    atomicMin(&pick_shared().best_id, own.best_run + first);
  }
  __syncthreads();
  return pick_shared().best_id;
}

// The lowest key up to `limit` at which the tokens' `amount(gap)` add up to `target`. Histograms of the row narrow the
// search until the rest of it fits in shared memory, which only a tie of thousands of tokens puts off.
template <typename Amount>
__device__ __forceinline__ uint64_t find_limit(RankedTokens tokens, uint64_t limit, uint32_t target, Amount amount) {
  Search search{{0, limit}, target};
  for (int bits = kFirstGapBits + kIdBits; !tokens.is_listed(); bits = search.range_bits()) {
    search.narrow(bits, [&](auto add) {
      tokens.each_in_row(search.range, [&](uint64_t key, float gap) { add(key, amount(gap)); });
    });
    tokens.try_listing(search.range);
  }
  return search.finish(
      [&](auto add) { tokens.each_listed(search.range, [&](uint64_t key, float gap) { add(key, amount(gap)); }); });
}

// With the tokens that tie with the k-th. If they are few, they are listed, and the row is never read again.
__device__ __forceinline__ uint64_t top_k_limit(RankedTokens& tokens, uint64_t limit, uint32_t top_k) {
  if (top_k <= blockDim.x) {
    // The k-th of the threads' best tokens is no better than the k-th of all.
    Search bound{{0, limit}, top_k};
    const uint64_t own_key = min(tokens.key(tokens.gap(tokens.own_best), 0), limit);
    bound.narrow(kFirstGapBits + kIdBits, [&](auto add) { add(own_key, 1); });
    limit = bound.range.last | kIdMask;
    tokens.try_listing({0, limit});
  }
  return find_limit(tokens, limit, top_k, [](float) { return 1u; }) | kIdMask;
}

// Lane `i` gets the sum over warp `i`.
__device__ __forceinline__ uint64_t warp_weights(uint64_t own_weight) {
  return across_warps<uint64_t>(warp_scan(own_weight).total, 0);
}

// The `warp_weights` of the tokens up to `limit`.
__device__ __forceinline__ uint64_t kept_weights(const RankedTokens& tokens, uint64_t limit) {
  uint64_t units = 0;
  if (tokens.is_listed()) {
    tokens.each_listed({0, limit}, [&](uint64_t, float gap) { units += in_units(tokens.weight(gap)); });
  } else {
    float weight = 0;
    tokens.each_in_row({0, limit}, [&](uint64_t, float gap) { weight += tokens.weight(gap); });
    units = in_units(weight);
  }
  return warp_weights(units);
}

// A weight as a search's amount, among tokens that weigh `total` units at most.
struct Share {
  float per_unit;

  __device__ __forceinline__ explicit Share(uint64_t total) { per_unit = __fdividef(kShareUnits, total); }
  __device__ __forceinline__ uint32_t operator()(float weight) const {
    return __float2uint_rn(weight * (kWeightUnits * per_unit));
  }
};

__device__ __forceinline__ uint64_t top_p_limit(const RankedTokens& tokens, uint64_t limit, double top_p,
                                                uint64_t total) {
  // Tokens below this weight are left out even if the whole vocabulary is like them.
  const float negligible = __fdividef(static_cast<float>(1 - top_p) * (total / kWeightUnits), 2 * tokens.row.size);
  const Share share(total);
  const uint32_t target = max(static_cast<uint32_t>(top_p * total * share.per_unit), 1u);
  const auto amount = [&](float gap) { return share(tokens.weight(gap)); };
  return find_limit(tokens, min(limit, tokens.limit_at(negligible)), target, amount);
}

// Inverts the distribution of the kept tokens, in the order of their ids. `weights` are those of the warps.
__device__ __forceinline__ int draw(const RankedTokens& tokens, uint64_t limit, uint64_t weights, double uniform) {
  const Scan<uint64_t> scan = warp_scan(weights);
  uint64_t point = min(static_cast<uint64_t>(uniform * scan.total), scan.total - 1), total = scan.total;
  int first = 0, end = tokens.row.size;
  if (!tokens.is_listed()) {  // Only the segment in which the point lies is read again.
    const int warp = warp_scan<int>(scan.before + weights <= point).total;
    point -= __shfl_sync(kAllLanes, scan.before, warp);
    total = __shfl_sync(kAllLanes, weights, warp) + kWarpSize;  // Each lane's sum was rounded.
    first = warp * tokens.row.segment_length();
    end = min(first + tokens.row.segment_length(), end);
  }
  const Share share(total);
  Search search{{static_cast<uint64_t>(first), static_cast<uint64_t>(end - 1)},
                static_cast<uint32_t>(static_cast<double>(point) * share.per_unit) + 1};
  const uint64_t id = search.finish([&](auto add) {
    const auto offer = [&](uint64_t key, float gap) {
      if (key <= limit && search.range.has(tokens.id_of(key))) add(tokens.id_of(key), share(tokens.weight(gap)));
    };
    if (tokens.is_listed()) return tokens.each_listed({0, limit}, offer);
    for (int id = first + threadIdx.x; id < end; id += blockDim.x) {
      const float gap = tokens.gap(tokens.row.logits[id]);
      offer(tokens.key(gap, id), gap);
    }
  });
  return min(id, static_cast<uint64_t>(end - 1));
}

__device__ __forceinline__ float log_of_total(uint64_t weights) {
  return logf(warp_scan(weights).total / kWeightUnits);
}

// Grid: x is the row.
__global__ void __launch_bounds__(kMaxPickThreads) pick_kernel(PickArgs args) {
  constexpr float kLog2E = 1.4426950408889634f;
  const PickRow& query = args.rows[blockIdx.x];
  float* logits = args.logits + static_cast<int64_t>(blockIdx.x) * args.vocab_size;
  const auto answer = [&](int token_id, float score) {
    if (threadIdx.x == 0) args.picks[blockIdx.x] = {token_id, score};
  };
  Search::clear_bins();
  if (threadIdx.x == 0) pick_shared().best_id = args.vocab_size - 1;
  edit_logits(args, query, logits);

  const LogitsRow row{logits, args.vocab_size};
  const bool draws = query.mode == PickMode::kDraw, has_top_k = draws && 0 < query.top_k && query.top_k < row.size;
  const float scale = draws ? fminf(fmaxf(kLog2E / static_cast<float>(query.temperature), FLT_MIN), FLT_MAX) : kLog2E;
  const OwnShare own = first_pass(row, scale, query.mode != PickMode::kBest && !has_top_k);
  const float best = warp_best(across_warps(warp_best(own.best), -INFINITY));
  if (query.mode == PickMode::kBest) return answer(find_best(row, own, best), best);
  if (!(fabsf(best) < INFINITY)) return answer(find_best(row, own, best), NAN);

  RankedTokens tokens{row, best, own.best, scale};
  uint64_t weights = warp_weights(in_units(own.weight * tokens.weight(tokens.gap(own.best))));
  if (!draws) return answer(find_best(row, own, best), -log_of_total(weights));

  uint64_t limit = tokens.limit_at(0x1p-64f);  // No sum could tell that the others are missing.
  if (has_top_k) limit = top_k_limit(tokens, limit, query.top_k);
  if (query.top_p < 1) {
    if (has_top_k) weights = kept_weights(tokens, limit);
    limit = top_p_limit(tokens, limit, query.top_p, warp_scan(weights).total);
  }
  if (query.min_p > 0) limit = min(limit, tokens.limit_at(query.min_p));
  if (has_top_k || query.top_p < 1 || query.min_p > 0) weights = kept_weights(tokens, limit);
  const int token_id = draw(tokens, limit, weights, query.uniform);
  answer(token_id, -tokens.gap(logits[token_id]) * scale / kLog2E - log_of_total(weights));
}

}  // namespace hf_paged::cuda
