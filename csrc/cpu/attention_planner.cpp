#include "cpu/attention_planner.h"

#include <algorithm>

namespace hf_paged {
namespace {

// A task is split if it is more than this fraction of a thread's work.
constexpr int kTasksPerThread = 4;

int32_t first_block(const Query& query) { return query.visible ? query.table[0] : -1; }

}  // namespace

AttentionPlanner::AttentionPlanner(std::vector<Query> queries, int num_kv_heads, int num_threads)
    : queries_(std::move(queries)) {
  std::stable_sort(queries_.begin(), queries_.end(),
                   [](const Query& a, const Query& b) { return first_block(a) < first_block(b); });
  int64_t total_work = 0;
  for (const Query& query : queries_) total_work += query.visible * num_kv_heads;
  const int64_t share = total_work / (int64_t(num_threads) * kTasksPerThread);

  for (size_t first = 0, next = 0; first < queries_.size(); first = next) {
    int64_t work = 0, context_len = 0;
    do {
      work += queries_[next].visible;
      context_len = std::max(context_len, queries_[next].visible);
      ++next;
    } while (next < queries_.size() && next - first < kMaxGroupQueries &&
             first_block(queries_[next]) == first_block(queries_[first]));
    const bool split = num_threads > 1 && work > share && context_len > kSegmentTokens;
    for (int head = 0; head < num_kv_heads; ++head) {
      add({&queries_[first], int(next - first), head, 0, context_len, -1}, split);
    }
  }
}

void AttentionPlanner::add(AttentionTask whole, bool split) {
  max_group_queries_ = std::max(max_group_queries_, whole.num_queries);
  if (!split) return tasks_.push_back(whole);
  whole.partial = num_partials_;
  merges_.push_back(whole);
  for (int64_t begin = 0; begin < whole.end; begin += kSegmentTokens) {
    const int64_t end = std::min(begin + kSegmentTokens, whole.end);
    tasks_.push_back({whole.queries, whole.num_queries, whole.kv_head, begin, end, num_partials_});
    num_partials_ += whole.num_queries;
  }
}

AttentionPlan AttentionPlanner::plan() const {
  return {tasks_.data(),           int64_t(tasks_.size()), merges_.data(),
          int64_t(merges_.size()), num_partials_,          max_group_queries_};
}

}  // namespace hf_paged
