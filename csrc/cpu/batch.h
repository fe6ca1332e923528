// A step's indices, checked. They are copied, so that nothing can change them between the check and their use.
#pragma once

#include <vector>

#include "cpu/operands.h"

namespace hf_paged {

using Indices = std::vector<int32_t>;

class Batch {
 public:
  Batch(Indices slots, const Indices& query_starts, const Indices& context_lens, const Indices& table_starts,
        Indices block_tables, int block_size);
  Batch(const Batch&) = delete;

  // Throws unless every slot and every block that is read lies inside this cache.
  void check_fits(const Cache&) const;

  int64_t num_tokens() const { return slots_.size(); }
  const int32_t* slots() const { return slots_.data(); }
  const std::vector<Query>& queries() const { return queries_; }
  // Only these tokens, which must ascend. Their outputs go to consecutive rows.
  std::vector<Query> queries_at(const Indices& rows) const;

 private:
  Indices slots_, block_tables_;
  std::vector<Query> queries_;
  int block_size_;
  int64_t last_block_ = -1;
};

}  // namespace hf_paged
