#include "cpu/batch.h"

#include <algorithm>

#include "cpu/require.h"

namespace hf_paged {

Batch::Batch(Indices slots, const Indices& query_starts, const Indices& context_lens, const Indices& table_starts,
             Indices block_tables, int block_size)
    : slots_(std::move(slots)), block_tables_(std::move(block_tables)), block_size_(block_size) {
  for (int32_t slot : slots_) {
    require(slot >= -1, "slot ", slot, " is negative");
    if (slot >= 0) last_block_ = std::max<int64_t>(last_block_, slot / block_size);
  }
  require(query_starts.front() == 0 && query_starts.back() == num_tokens() &&
              std::is_sorted(query_starts.begin(), query_starts.end()),
          "query_starts must rise from 0 to the number of tokens, ", num_tokens());
  queries_.reserve(slots_.size());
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
      queries_.push_back({table, context_len ? context_len - (end - 1 - token) : 0, token, token});
    }
  }
}

void Batch::check_fits(const Cache& cache) const {
  require(cache.block_size == block_size_, "the batch is for blocks of ", block_size_, ", not ", cache.block_size);
  require(last_block_ < cache.num_blocks, "block ", last_block_, " is outside a cache of ", cache.num_blocks,
          " blocks");
}

std::vector<Query> Batch::queries_at(const Indices& rows) const {
  std::vector<Query> chosen;
  for (int32_t row : rows) {
    require(row > (chosen.empty() ? -1 : chosen.back().token) && row < num_tokens(),
            "rows must ascend within the batch's ", num_tokens(), " tokens, but one is ", row);
    chosen.push_back({queries_[row].table, queries_[row].visible, row, int64_t(chosen.size())});
  }
  return chosen;
}

}  // namespace hf_paged
