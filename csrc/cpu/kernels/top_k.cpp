// The best k of each row of logits. Whole vectors are compared with the worst entry kept so far, and few get past it.
#include "cpu/kernels/top_k.h"

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/rows.h"
#include "cpu/team.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

// A heap of token ids with the worst on top.
class Shortlist {
 public:
  // Starts with the first `size` tokens.
  Shortlist(const float* logits, int64_t* ids, int64_t size) : logits_(logits), ids_(ids), size_(size) {
    for (int64_t i = size - 1; i >= 0; --i) sink(i, i);
  }

  float worst() const { return logits_[ids_[0]]; }

  void offer(int64_t id) {
    if (beats(id, ids_[0])) sink(0, id);
  }

  // Leaves the ids best first.
  void sort() {
    while (--size_ > 0) {
      const int64_t last = ids_[size_];
      ids_[size_] = ids_[0];
      sink(0, last);
    }
  }

 private:
  // NaN ranks first, and the lower id among equals.
  bool beats(int64_t id, int64_t other) const {
    const float a = logits_[id], b = logits_[other];
    if (a != a || b != b) return a != a && (b == b || id < other);
    return a > b || (a == b && id < other);
  }

  void sink(int64_t hole, int64_t id) {
    for (int64_t child; (child = 2 * hole + 1) < size_; hole = child) {
      if (child + 1 < size_ && beats(ids_[child], ids_[child + 1])) ++child;
      if (beats(ids_[child], id)) break;
      ids_[hole] = ids_[child];
    }
    ids_[hole] = id;
  }

  const float* logits_;
  int64_t* ids_;
  int64_t size_;
};

}  // namespace

void choose(const float* logits, int64_t width, int64_t k, int64_t* ids) {
  Shortlist shortlist(logits, ids, k);
  Floats bar = splat(shortlist.worst());
  int64_t id = k;
  for (; id + kLanes <= width; id += kLanes) {
    if (all_at_most(load(logits + id), bar)) continue;
    for (int lane = 0; lane < kLanes; ++lane) shortlist.offer(id + lane);
    bar = splat(shortlist.worst());
  }
  for (; id < width; ++id) shortlist.offer(id);
  shortlist.sort();
}

float logsumexp(const float* logits, int64_t width, float largest) {
  if (!__builtin_isfinite(largest)) return largest;
  // Summed in stretches, or a large vocabulary's small terms would round away.
  constexpr int64_t kStretch = 32 * kLanes;
  double total = 0;
  for (int64_t i = 0; i < width;) {
    const int64_t end = min(i + kStretch, width);
    Floats sum = {};
    for (; i + kLanes <= end; i += kLanes) sum += exp_nonpositive(load(logits + i) - largest);
    if (i < end) sum += exp_nonpositive(keep_first(load_some(logits + i, end - i) - largest, end - i, -kInfinity));
    total += sum_of(sum);
    i = end;
  }
  return largest + __builtin_log(total);
}

void top_k(Resources resources, Rows logits, int64_t num_rows, int64_t width, const TopK& best) {
  run_team(threads_for((num_rows - 1) * width, resources.num_threads), [&](Worker& worker) {
    worker.for_each(num_rows, [&](int64_t row) {
      const float* scores = static_cast<float*>(row_at(logits, row));
      int64_t* ids = best.token_ids + row * best.k;
      choose(scores, width, best.k, ids);
      for (int64_t i = 0; i < best.k; ++i) best.values[row * best.k + i] = scores[ids[i]];
      if (best.logsumexp) best.logsumexp[row] = logsumexp(scores, width, scores[ids[0]]);
    });
  });
}

}  // namespace hf_paged::HF_PAGED_ISA
