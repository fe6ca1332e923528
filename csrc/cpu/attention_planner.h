// Cuts a step's attention into tasks. Queries that start with the same block go together, so that a prompt's own
// context, or one that beams, samples or prompts share, comes from memory once for all of them.
#pragma once

#include <vector>

#include "cpu/operands.h"

namespace hf_paged {

class AttentionPlanner {
 public:
  AttentionPlanner(std::vector<Query> queries, int num_kv_heads, int num_threads);
  AttentionPlanner(const AttentionPlanner&) = delete;

  // Valid while the planner lives.
  AttentionPlan plan() const;

 private:
  void add(AttentionTask whole, bool split);

  std::vector<Query> queries_;
  std::vector<AttentionTask> tasks_, merges_;
  int64_t num_partials_ = 0, work_ = 0;
  int max_group_queries_ = 0;
};

}  // namespace hf_paged
