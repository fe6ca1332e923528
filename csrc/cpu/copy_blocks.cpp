#include "cpu/copy_blocks.h"

#include <algorithm>
#include <cstring>

#include "cpu/require.h"
#include "cpu/team.h"

namespace hf_paged {
namespace {

int64_t block_bytes(const Cache& cache) {
  const int64_t width = cache.key_dim + cache.value_dim;
  const int64_t head_bytes = cache.is_int8 ? width + kScaleBytes : width * (cache.dtype == Dtype::float32 ? 4 : 2);
  return head_bytes * cache.num_kv_heads * cache.block_size;
}

void check_independent(const std::vector<int32_t>& pairs) {
  std::vector<int32_t> sorted = pairs;
  std::sort(sorted.begin(), sorted.end());
  for (size_t i = 1; i < pairs.size(); i += 2) {
    const auto uses = std::equal_range(sorted.begin(), sorted.end(), pairs[i]);
    require(uses.second - uses.first == 1, "block ", pairs[i], " is a target, and also a source or another target");
  }
}

}  // namespace

void copy_blocks(const std::vector<Cache>& layers, const std::vector<int32_t>& pairs, int num_threads) {
  const int64_t num_pairs = pairs.size() / 2;
  int64_t total_bytes = 0;
  for (const Cache& cache : layers) {
    for (int32_t block : pairs) {
      require(block >= 0 && block < cache.num_blocks, "block ", block, " is outside a cache of ", cache.num_blocks,
              " blocks");
    }
    total_bytes += num_pairs * block_bytes(cache);
  }
  check_independent(pairs);
  run_team(threads_for(total_bytes / 4, num_threads), [&](Worker& worker) {
    worker.for_each(layers.size() * num_pairs, [&](int64_t task) {
      const Cache& cache = layers[task / num_pairs];
      const int32_t* pair = &pairs[task % num_pairs * 2];
      const int64_t bytes = block_bytes(cache);
      char* data = static_cast<char*>(cache.data);
      std::memcpy(data + pair[1] * bytes, data + pair[0] * bytes, bytes);
    });
  });
}

}  // namespace hf_paged
