// Rows that are sorted by expert. Each expert's rows are packed as a matrix of their own, and all share one loop.
#pragma once

#include "cpu/kernels/matmul.h"

namespace hf_paged::HF_PAGED_ISA {

struct Group {
  PackedRows part_of(const PackedRows& all, int64_t num_columns) const {
    return all.part(num_rows, num_columns, packed_row);
  }
  // The group's own expert, and its own rows of a matrix.
  Linear part_of(const Linear& experts) const;
  Rows part_of(Rows all) const { return {row_at(all, first_row), all.dtype, all.stride}; }

  int64_t expert, first_row, num_rows, packed_row;
};

// The experts that have rows. The threads share these, so only a task may touch them.
class Groups {
 public:
  Groups(Scratch&, int64_t max_experts);

  // The packed rows that any grouping fits in.
  static int64_t packed_rows(int64_t num_rows, int64_t num_experts) {
    return num_rows + min(num_rows, num_experts) * (kQuads - 1);
  }

  // Expert `e` has the rows from `starts[e]` to `starts[e + 1]`.
  void assign(const int32_t* starts, int64_t num_experts) const;
  const Group& of_row(int64_t row) const;

  // A loop of the team: `visit(group, block)` for all blocks of every group's product. A worker that has fallen behind
  // must still count the same tasks, so their number follows from `max_groups` and not from the groups themselves.
  template <class Visit>
  void for_each_block(Worker& worker, int num_threads, int64_t max_groups, const PackedRows& input,
                      const Linear& experts, bool for_packing, const Visit& visit) const {
    const int64_t shares = num_threads * ceil_div(kTasksPerThread, max(max_groups, 1));
    worker.for_each(max_groups * shares, [&](int64_t task) {
      if (task / shares >= *size_) return;
      const Group& group = groups_[task / shares];
      const int group_threads = min(num_threads, ceil_div(kTasksPerThread * num_threads, *size_));
      const BlockGrid grid(group.part_of(input, experts.in_features), experts, group_threads, for_packing);
      const int64_t share = task % shares;
      for (int64_t i = grid.size() * share / shares; i < grid.size() * (share + 1) / shares; ++i) visit(group, grid[i]);
    });
  }

  // A loop of the team: every group's product, into its rows of `output`.
  void multiply_all(Worker&, int num_threads, int64_t max_groups, const PackedRows& input, const Linear& experts,
                    Rows output, const MatmulSpace&) const;

 private:
  static constexpr int kTasksPerThread = 16;

  Group* groups_;
  int64_t* size_;
};

}  // namespace hf_paged::HF_PAGED_ISA
