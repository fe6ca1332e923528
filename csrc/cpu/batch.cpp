#include "cpu/batch.h"

#include <algorithm>

#include "cpu/require.h"

namespace hf_paged {
namespace {

int64_t first_visible(int64_t position, const AttentionParams& params) {
  const int64_t in_window = params.window ? position + 1 - params.window : 0;
  return std::max(in_window, params.chunk ? position - position % params.chunk : 0);
}

}  // namespace

void check_starts(const char* name, const Indices& starts, int64_t num_rows) {
  require(starts.front() == 0 && starts.back() == num_rows && std::is_sorted(starts.begin(), starts.end()), name,
          " must rise from 0 to the number of tokens, ", num_rows);
}

void check_state_slots(Indices slots, int64_t num_states) {
  std::sort(slots.begin(), slots.end());
  for (size_t i = 0; i < slots.size(); ++i) {
    require(slots[i] >= 0 && slots[i] < num_states, "slot ", slots[i], " is outside a pool of ", num_states, " states");
    require(!i || slots[i] != slots[i - 1], "slot ", slots[i], " comes twice");
  }
}

Batch::Batch(Indices slots, const Indices& query_starts, const Indices& context_lens, const Indices& table_starts,
             Indices block_tables, int block_size)
    : slots_(std::move(slots)), block_tables_(std::move(block_tables)), block_size_(block_size) {
  for (int32_t slot : slots_) {
    require(slot >= -1, "slot ", slot, " is negative");
    if (slot >= 0) last_block_ = std::max<int64_t>(last_block_, slot / block_size);
  }
  check_starts("query_starts", query_starts, num_tokens());
  tokens_.reserve(slots_.size());
  for (size_t seq = 0; seq < context_lens.size(); ++seq) {
    const int64_t first = query_starts[seq], end = query_starts[seq + 1], context_len = context_lens[seq];
    require(context_len == 0 || context_len >= end - first, "sequence ", seq, " has ", end - first,
            " tokens but a context of ", context_len);
    const int64_t table_start = context_len ? table_starts[seq] : 0;
    const int64_t num_blocks = (context_len + block_size - 1) / block_size;
    require(table_start >= 0 && table_start + num_blocks <= int64_t(block_tables_.size()), "sequence ", seq, " needs ",
            num_blocks, " blocks from entry ", table_start, " of block_tables, which has ", block_tables_.size());
    const int32_t* table = block_tables_.data() + table_start;
    for (int64_t i = 0; i < num_blocks; ++i) {
      require(table[i] >= 0, "block ", table[i], " is negative");
      last_block_ = std::max<int64_t>(last_block_, table[i]);
    }
    for (int64_t token = first; token < end; ++token) {
      tokens_.push_back(context_len ? Token{table, context_len - (end - token), context_len - (end - first)}
                                    : Token{table, -1, -1});
    }
  }
}

void Batch::check_fits(const Cache& cache) const {
  require(cache.block_size == block_size_, "the batch is for blocks of ", block_size_, ", not ", cache.block_size);
  require(last_block_ < cache.num_blocks, "block ", last_block_, " is outside a cache of ", cache.num_blocks,
          " blocks");
}

AttentionPlan Batch::plan(const AttentionParams& params, int num_kv_heads, int num_threads) const {
  const std::lock_guard<std::mutex> lock(planners_mutex_);
  const std::tuple kind(params.window, params.chunk, num_kv_heads, num_threads);
  auto found = planners_.find(kind);
  if (found == planners_.end()) {
    std::vector<Query> queries(num_tokens());
    for (int64_t token = 0; token < num_tokens(); ++token) queries[token] = query_for(token, token, params);
    found = planners_.try_emplace(kind, std::move(queries), num_kv_heads, num_threads).first;
  }
  return found->second.plan();
}

std::vector<Query> Batch::queries_at(const Indices& rows, const AttentionParams& params) const {
  std::vector<Query> chosen;
  for (int32_t row : rows) {
    require(row > (chosen.empty() ? -1 : chosen.back().token) && row < num_tokens(),
            "rows must ascend within the batch's ", num_tokens(), " tokens, but one is ", row);
    chosen.push_back(query_for(row, chosen.size(), params));
  }
  return chosen;
}

Query Batch::query_for(int64_t token, int64_t output_row, const AttentionParams& params) const {
  require(params.window >= 0 && params.chunk >= 0, "window ", params.window, " and chunk ", params.chunk,
          " must not be negative");
  const auto [table, position, first_position] = tokens_[token];
  if (position < 0) return {table, 0, 0, token, output_row, -1};
  const int32_t first_block = table[first_visible(first_position, params) / block_size_];
  return {table, first_visible(position, params), position + 1, token, output_row, first_block};
}

}  // namespace hf_paged
