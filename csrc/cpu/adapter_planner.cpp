#include "cpu/adapter_planner.h"

#include <algorithm>

#include "cpu/require.h"

namespace hf_paged {

Adapter::Adapter(std::vector<std::vector<LowRank>> terms) : terms_(std::move(terms)) {
  for (const std::vector<LowRank>& site : terms_) {
    sites_.push_back({site.data(), site.data() + site.size()});
    int64_t total = 0;
    for (const LowRank& term : site) total += (term.rank + kRankStep - 1) / kRankStep * kRankStep;
    max_rank_ = std::max(max_rank_, total);
  }
}

AdapterPlanner::AdapterPlanner(const std::vector<const Adapter*>& adapters, const Indices& choices)
    : rows_(adapters.size()) {
  for (size_t row = 0; row < choices.size(); ++row) {
    const int32_t choice = choices[row];
    require(choice >= 0 && size_t(choice) < adapters.size(), "adapter ", choice, " is not one of ", adapters.size());
    if (adapters[choice]) rows_[choice].push_back(row);
  }
  for (size_t i = 0; i < adapters.size(); ++i) {
    for (size_t first = 0; first < rows_[i].size(); first += kMaxBundleRows) {
      const int64_t count = std::min<int64_t>(kMaxBundleRows, rows_[i].size() - first);
      bundles_.push_back({adapters[i]->sites().data(), rows_[i].data() + first, count});
    }
  }
}

}  // namespace hf_paged
