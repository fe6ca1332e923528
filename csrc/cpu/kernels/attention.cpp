#include "cpu/kernels/attention.h"

#include "cpu/kernels/entry_points.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

// Consecutive queries of a task that read the same blocks in the span at `start`.
struct Run {
  int64_t start;
  int first_query, end_query;
  int begin, end;        // The tokens of the span that any of them sees.
  const int32_t* table;  // Null when the task has no more runs.
};

bool sees_any(const Query& query, int64_t start, int64_t num_tokens) {
  return query.begin < start + num_tokens && query.end > start;
}

Run run_of_one(const AttentionTask& task, int index, int64_t start) {
  const Query& query = task.queries[index];
  return {start,      index, index + 1, int(max(query.begin - start, 0)), int(min(query.end - start, kSpanTokens)),
          query.table};
}

// A run must not cover a token that none of its queries sees, since that token's block may hold anything.
bool can_join(const Run& a, const Run& b, int block_shift) {
  if (a.table == b.table) return a.begin <= b.end && b.begin <= a.end;
  if (a.begin != b.begin || a.end < kSpanTokens || b.end < kSpanTokens) return false;
  for (int64_t i = (a.start + a.begin) >> block_shift; i <= (a.start + a.end - 1) >> block_shift; ++i) {
    if (a.table[i] != b.table[i]) return false;
  }
  return true;
}

// The first run from this query of this span on. A span's runs come together, while its shared blocks are cached.
Run find_run(const AttentionTask& task, int64_t start, int query, int block_shift) {
  for (; start < task.end; start += kSpanTokens, query = 0) {
    while (query < task.num_queries && !sees_any(task.queries[query], start, kSpanTokens)) ++query;
    if (query == task.num_queries) continue;
    Run run = run_of_one(task, query, start);
    while (++query < task.num_queries && sees_any(task.queries[query], start, kSpanTokens)) {
      const Run next = run_of_one(task, query, start);
      if (!can_join(run, next, block_shift)) break;
      run = {start,     run.first_query, next.end_query, int(min(run.begin, next.begin)), int(max(run.end, next.end)),
             next.table};
    }
    return run;
  }
  return {};
}

Run first_run(const AttentionTask& task, int block_shift) {
  return find_run(task, task.begin & -kSpanTokens, 0, block_shift);
}

// Copies short pages, or values that are not whole vectors wide, into the shape that the tiles read.
template <class T>
void stage_span(const Pages<T>& pages, const Run& run, T* staging, Span<T>& span) {
  const int value_dim = pages.value_dim, width = span.value_width, depth = kDepth<T>;
  const int page_size = kPageTokens * (pages.token_size - value_dim + width), first = run.begin & -pages.page_tokens;
  for (int at = first; at < run.end; at += pages.page_tokens) {
    const int page = at / kPageTokens, token = at % kPageTokens;
    T* keys = staging + page * page_size;
    span.keys[page] = span.upcoming_keys[page] = keys;
    if (!token || at == first) __builtin_memset(keys, 0, page_size * sizeof(T));
    T* source = pages.keys_at(run.table, run.start + at);
    if constexpr (kHasScales<T>) {
      BFloat16* scales = reinterpret_cast<BFloat16*>(keys + span.scales_offset()) + token;
      __builtin_memcpy(scales, pages.key_scales(source), pages.page_tokens * sizeof(BFloat16));
      __builtin_memcpy(scales + kPageTokens, pages.value_scales(source), pages.page_tokens * sizeof(BFloat16));
    }
    for (int i = 0; i < pages.key_dim; i += depth) {
      for (int t = 0; t < pages.page_tokens; ++t) {
        __builtin_memcpy(keys + i * kPageTokens + pages.key_index(token + t),
                         source + i * pages.page_tokens + pages.key_index(t), depth * sizeof(T));
      }
    }
    T* values = keys + span.values_offset + (token & -depth) * width + token % depth;
    source += pages.values_offset;
    if (pages.value_depth < depth) {
      for (int i = 0; i < value_dim; ++i) values[i * depth] = source[i];
      continue;
    }
    for (int t = 0; t < pages.page_tokens; t += depth) {
      __builtin_memcpy(values + t * width, source + t * value_dim, depth * value_dim * sizeof(T));
    }
  }
}

template <class T>
void locate_span(const Pages<T>& pages, const Run& run, const Pages<T>& upcoming_pages, const Run& upcoming,
                 Span<T>& span) {
  int upcoming_at = upcoming.begin & -kPageTokens;
  for (int at = run.begin & -kPageTokens; at < run.end; at += kPageTokens, upcoming_at += kPageTokens) {
    const int page = at / kPageTokens;
    span.keys[page] = pages.keys_at(run.table, run.start + at);
    span.upcoming_keys[page] = upcoming_at < upcoming.end
                                   ? upcoming_pages.keys_at(upcoming.table, upcoming.start + upcoming_at)
                                   : span.keys[page] + span.values_offset;
  }
}

bool needs_staging(const Cache& cache) { return cache.block_size < kPageTokens || cache.value_dim % kLanes; }

void clear(Softmax& softmax, int width) {
  for (int i = 0; i < width; i += kLanes) store(softmax.weighted_values + i, Floats{});
  softmax.weight_sums = Floats{};
  softmax.largest = -kInfinity;
}

void copy(Softmax& target, const Softmax& source, int width) {
  for (int i = 0; i < width; i += kLanes) store(target.weighted_values + i, load(source.weighted_values + i));
  target.weight_sums = source.weight_sums;
  target.largest = source.largest;
}

void merge(Softmax& total, const Softmax& segment, int width) {
  const float largest = total.largest > segment.largest ? total.largest : segment.largest;
  const Floats old_share = exp_nonpositive(splat(total.largest - largest));
  const Floats new_share = exp_nonpositive(splat(segment.largest - largest));
  for (int i = 0; i < width; i += kLanes) {
    store(total.weighted_values + i,
          load(total.weighted_values + i) * old_share + load(segment.weighted_values + i) * new_share);
  }
  total.weight_sums = total.weight_sums * old_share + segment.weight_sums * new_share;
  total.largest = largest;
}

// One thread's part in a call. A task's rows are its queries' heads: [query][head of the group].
struct TaskRunner {
  const AttentionCall& call;
  Rows output;
  const PackedRows* packed_output;
  int group_heads;
  AttentionRow* rows;
  void* staging;
  Softmax* partials;

  template <class Visit>
  void for_each_row(const AttentionTask& task, const Visit& visit) const {
    for (int64_t q = 0, row = 0; q < task.num_queries; ++q) {
      for (int h = 0; h < group_heads; ++h) visit(row++, task.queries[q], task.kv_head * group_heads + h);
    }
  }

  // What turns the weighted values into their mean. A sink takes its share of the weight, and adds no value.
  float normalizer(const Softmax& total, int head) const {
    const float sum = sum_of(total.weight_sums);
    return 1 / (call.params.sinks ? sum + __builtin_expf(call.params.sinks[head] - total.largest) : sum);
  }

  void finish(const Softmax& total, const Query& query, int head) const {
    const int value_dim = call.cache.value_dim;
    const float factor = query.end ? normalizer(total, head) : 0;
    float result[kMaxHeadDim];
    for (int i = 0; i < value_dim; i += kLanes) {
      store(result + i, query.end ? load(total.weighted_values + i) * factor : Floats{});
    }
    if (packed_output) return packed_output->put(query.output_row, head * value_dim, result, value_dim);
    narrow(result, row_at(output, query.output_row, head * value_dim), output.dtype, value_dim);
  }

  // Folds the segment at `start` into a row's total, and delivers the result after the row's last segment.
  void add_segment(Softmax& total, const Softmax& segment, int64_t start, const Query& query, int head) const {
    const bool is_first = query.begin >= start, is_last = query.end <= start + kSegmentTokens;
    if (query.end && !sees_any(query, start, kSegmentTokens)) return;
    if (is_first && is_last) return finish(segment, query, head);
    if (is_first) return copy(total, segment, call.cache.value_dim);
    merge(total, segment, call.cache.value_dim);
    if (is_last) finish(total, query, head);
  }

  void end_segment(const AttentionTask& task, int64_t start) const {
    for_each_row(task, [&](int64_t r, const Query& query, int head) {
      if (task.partial < 0) return add_segment(rows[r].total, rows[r].segment, start, query, head);
      copy(partials[task.partial * group_heads + r], rows[r].segment, call.cache.value_dim);
    });
  }

  // `next` is the task that this thread will probably get after this one.
  template <class T>
  void attend(const AttentionTask& task, const AttentionTask* next) const {
    using Operand = typename Product<T>::Operand;
    const int key_dim = call.cache.key_dim, value_dim = call.cache.value_dim;
    for_each_row(task, [&](int64_t r, const Query& query, int head) {
      rows[r].begin = query.begin;
      rows[r].end = query.end;
      rows[r].alibi_slope = call.params.alibi_slopes ? call.params.alibi_slopes[head] : 0;
      const void* source = head_at(call.query, query.token, head);
      Operand* target = reinterpret_cast<Operand*>(rows[r].query);
      if (call.query.dtype == Dtype::float32) return convert(static_cast<const float*>(source), target, key_dim);
      if constexpr (kHasScales<T>) return widen(source, call.query.dtype, target, key_dim);
      convert(static_cast<const T*>(source), target, key_dim);
    });

    const Pages<T> pages(call.cache, task.kv_head);
    Span<T> span;
    span.key_dim = key_dim;
    span.values_offset = kPageTokens * key_dim;
    span.value_width = round_up(value_dim, kLanes);
    Run run = first_run(task, pages.block_shift);
    int64_t start = task.begin & -kSegmentTokens;
    do {
      for_each_row(task, [&](int64_t r, const Query&, int) { clear(rows[r].segment, value_dim); });
      while (run.table && run.start < start + kSegmentTokens) {
        const Run following = find_run(task, run.start, run.end_query, pages.block_shift);
        if (needs_staging(call.cache)) {
          stage_span(pages, run, static_cast<T*>(staging), span);
        } else if (following.table || !next) {
          locate_span(pages, run, pages, following, span);
        } else {
          locate_span(pages, run, Pages<T>(call.cache, next->kv_head), first_run(*next, pages.block_shift), span);
        }
        span.start = run.start;
        attend_to_span(rows + run.first_query * group_heads, (run.end_query - run.first_query) * group_heads, span,
                       call.params);
        run = following;
      }
      end_segment(task, start);
      start += kSegmentTokens;
    } while (start < task.end);
  }

  void merge_partials(const AttentionTask& task) const {
    for_each_row(task, [&](int64_t r, const Query& query, int head) {
      const Softmax* segment = partials + task.partial * group_heads + r;
      for (int64_t start = task.begin & -kSegmentTokens; start < query.end; start += kSegmentTokens) {
        add_segment(rows[r].total, *segment, start, query, head);
        segment += task.num_queries * group_heads;
      }
    });
  }
};

}  // namespace

void AttentionNeeds::include(const AttentionPlan& plan, const Cache& cache, int num_heads) {
  const int64_t group_heads = num_heads / cache.num_kv_heads;
  num_rows = max(num_rows, plan.max_group_queries * group_heads);
  num_partials = max(num_partials, plan.num_partials * group_heads);
  if (needs_staging(cache)) {
    staged_floats = max(staged_floats, kSpanTokens * (cache.key_dim + round_up(cache.value_dim, kLanes)));
  }
}

Attention::Attention(Resources resources, const AttentionNeeds& needs)
    : rows_(resources.scratch, resources.num_threads, needs.num_rows),
      staged_spans_(resources.scratch, resources.num_threads, needs.staged_floats),
      partials_(static_cast<Softmax*>(resources.scratch.take(needs.num_partials * sizeof(Softmax)))) {}

void Attention::run(Worker& worker, const AttentionCall& call, Rows output, const PackedRows* packed_output) const {
  const AttentionPlan& plan = call.plan;
  const int group_heads = call.num_heads / call.cache.num_kv_heads;
  const TaskRunner runner{
      call, output, packed_output, group_heads, rows_[worker.index], staged_spans_[worker.index], partials_};
  worker.for_each(plan.num_tasks, [&](int64_t i) {
    const AttentionTask* next = i + 1 < plan.num_tasks ? &plan.tasks[i + 1] : nullptr;
    with_stored_type(call.cache, [&](auto type) { runner.attend<decltype(type)>(plan.tasks[i], next); });
  });
  worker.for_each(plan.num_merges, [&](int64_t i) { runner.merge_partials(plan.merges[i]); });
}

void attention(Resources resources, const AttentionCall& call, Rows output) {
  resources.num_threads =
      threads_for(call.plan.work * (call.cache.key_dim + call.cache.value_dim), resources.num_threads);
  AttentionNeeds needs;
  needs.include(call.plan, call.cache, call.num_heads);
  const Attention kernel(resources, needs);
  run_team(resources.num_threads, [&](Worker& worker) { kernel.run(worker, call, output, nullptr); });
}

}  // namespace hf_paged::HF_PAGED_ISA
