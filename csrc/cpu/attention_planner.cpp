#include "cpu/attention_planner.h"

#include <algorithm>

namespace hf_paged {
namespace {

// A task is split if it is more than this fraction of a thread's work.
constexpr int kTasksPerThread = 4;

}  // namespace

AttentionPlanner::AttentionPlanner(std::vector<Query> queries, int num_kv_heads, int num_threads)
    : queries_(std::move(queries)) {
  std::stable_sort(queries_.begin(), queries_.end(),
                   [](const Query& a, const Query& b) { return a.first_block < b.first_block; });
  for (const Query& query : queries_) work_ += (query.end - query.begin) * num_kv_heads;
  const int64_t share = work_ / (int64_t(num_threads) * kTasksPerThread);

  for (size_t first = 0, next = 0; first < queries_.size(); first = next) {
    int64_t work = 0, begin = queries_[first].begin, end = 0;
    do {
      work += queries_[next].end - queries_[next].begin;
      begin = std::min(begin, queries_[next].begin);
      end = std::max(end, queries_[next].end);
      ++next;
    } while (next < queries_.size() && next - first < kMaxGroupQueries &&
             queries_[next].first_block == queries_[first].first_block);
    const bool split = num_threads > 1 && work > share && end - begin > kSegmentTokens;
    for (int head = 0; head < num_kv_heads; ++head) {
      add({&queries_[first], int(next - first), head, begin, end, -1}, split);
    }
  }
}

void AttentionPlanner::add(AttentionTask whole, bool split) {
  max_group_queries_ = std::max(max_group_queries_, whole.num_queries);
  if (!split) return tasks_.push_back(whole);
  whole.partial = num_partials_;
  merges_.push_back(whole);
  for (int64_t begin = whole.begin, end; begin < whole.end; begin = end) {
    end = std::min((begin / kSegmentTokens + 1) * kSegmentTokens, whole.end);
    tasks_.push_back({whole.queries, whole.num_queries, whole.kv_head, begin, end, num_partials_});
    num_partials_ += whole.num_queries;
  }
}

AttentionPlan AttentionPlanner::plan() const {
  return {tasks_.data(), int64_t(tasks_.size()), merges_.data(), int64_t(merges_.size()),
          num_partials_, max_group_queries_,     work_};
}

}  // namespace hf_paged
