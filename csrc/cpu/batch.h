// A step's indices, checked. They are copied, so that nothing can change them between the check and their use.
#pragma once

#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "cpu/attention_planner.h"

namespace hf_paged {

using Indices = std::vector<int32_t>;

// Throws unless `starts` rises from 0 to `num_rows`.
void check_starts(const char* name, const Indices& starts, int64_t num_rows);

// Throws unless each slot is below `num_states`, and none comes twice.
void check_state_slots(Indices slots, int64_t num_states);

class Batch {
 public:
  Batch(Indices slots, const Indices& query_starts, const Indices& context_lens, const Indices& table_starts,
        Indices block_tables, int block_size);
  Batch(const Batch&) = delete;

  // Throws unless every slot and every block that is read lies inside this cache.
  void check_fits(const Cache&) const;

  int64_t num_tokens() const { return slots_.size(); }
  const int32_t* slots() const { return slots_.data(); }

  // Attention for all tokens. Alike layers get the same plan, which lives as long as the batch.
  AttentionPlan plan(const AttentionParams&, int num_kv_heads, int num_threads) const;
  // Only these tokens, which must ascend. Their outputs go to consecutive rows.
  std::vector<Query> queries_at(const Indices& rows, const AttentionParams&) const;

 private:
  struct Token {
    const int32_t* table;
    int64_t position, first_position;  // Its own, and that of its sequence's first new token. -1 for padding.
  };

  Query query_for(int64_t token, int64_t output_row, const AttentionParams&) const;

  Indices slots_, block_tables_;
  std::vector<Token> tokens_;
  mutable std::mutex planners_mutex_;
  mutable std::map<std::tuple<int64_t, int64_t, int, int>, AttentionPlanner> planners_;
  int block_size_;
  int64_t last_block_ = -1;
};

}  // namespace hf_paged
