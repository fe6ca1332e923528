#include "cpu/kernels/grouped_matmul.h"

#include "cpu/kernels/entry_points.h"

namespace hf_paged::HF_PAGED_ISA {

Linear Group::part_of(const Linear& experts) const {
  Linear own = experts;
  if (Quantization& quantization = own.quantization; quantization.bits) {
    const int64_t first_scale = expert * quantization.expert_scale_stride;
    own.weight = static_cast<const uint8_t*>(own.weight) + expert * own.expert_stride;
    quantization.scales = element_at(quantization.scales, quantization.scale_dtype, first_scale);
    if (quantization.zeros) quantization.zeros += first_scale;
  } else if (own.weight) {
    own.weight = element_at(own.weight, own.dtype, expert * own.expert_stride);
  }
  if (own.bias) own.bias = element_at(own.bias, own.dtype, expert * own.expert_bias_stride);
  return own;
}

Groups::Groups(Scratch& scratch, int64_t max_experts)
    : groups_(static_cast<Group*>(scratch.take(max_experts * sizeof(Group)))),
      size_(static_cast<int64_t*>(scratch.take(sizeof(int64_t)))) {}

void Groups::assign(const int32_t* starts, int64_t num_experts) const {
  *size_ = 0;
  for (int64_t expert = 0, packed_row = 0; expert < num_experts; ++expert) {
    const int64_t num_rows = starts[expert + 1] - starts[expert];
    if (num_rows) groups_[(*size_)++] = {expert, starts[expert], num_rows, packed_row};
    packed_row += round_up(num_rows, kQuads);
  }
}

const Group& Groups::of_row(int64_t row) const {
  int64_t low = 0;
  for (int64_t high = *size_; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (groups_[middle].first_row <= row ? low : high) = middle;
  }
  return groups_[low];
}

void Groups::multiply_all(Worker& worker, int num_threads, int64_t max_groups, const PackedRows& input,
                          const Linear& experts, Rows output, const MatmulSpace& space) const {
  for_each_block(worker, num_threads, max_groups, input, experts, false, [&](const Group& group, Block block) {
    multiply_into(group.part_of(input, experts.in_features), group.part_of(experts), block, group.part_of(output),
                  false, space);
  });
}

void grouped_linear(Resources resources, Rows input, const int32_t* group_starts, int64_t num_experts,
                    const Linear& experts, Rows output) {
  const int64_t num_rows = group_starts[num_experts], width = experts.in_features;
  resources.num_threads = threads_for(num_rows * width * experts.out_features, resources.num_threads);
  const PackedRows packed(resources.scratch, Groups::packed_rows(num_rows, num_experts), width, experts.dtype, experts);
  const MatmulSpaces spaces(resources, num_rows, width);
  const Groups groups(resources.scratch, num_experts);
  groups.assign(group_starts, num_experts);
  run_team(resources.num_threads, [&](Worker& worker) {
    const MatmulSpace space = spaces[worker.index];
    worker.for_each(num_rows, [&](int64_t row) {
      const Group& group = groups.of_row(row);
      widen(row_at(input, row), input.dtype, space.panel, width);
      group.part_of(packed, width).put(row - group.first_row, 0, space.panel, width);
    });
    groups.multiply_all(worker, resources.num_threads, min(num_rows, num_experts), packed, experts, output, space);
  });
}

}  // namespace hf_paged::HF_PAGED_ISA
