#include "cpu/kernels/attention.h"

#include "cpu/kernels/entry_points.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

// Consecutive queries of a task that read the same blocks in the span at `start`.
struct Run {
  int64_t start;
  int first, end;
  const Query* longest;  // Null when the task has no more runs.
};

bool share_span(const Query& a, const Query& b, int64_t start, int block_shift) {
  if (a.table == b.table) return true;
  const int64_t end = start + kSpanTokens;
  if (a.visible < end || b.visible < end) return false;
  for (int64_t i = start >> block_shift; i <= (end - 1) >> block_shift; ++i) {
    if (a.table[i] != b.table[i]) return false;
  }
  return true;
}

// The first run from this query of this span on. A span's runs come together, while its shared blocks are cached.
Run find_run(const AttentionTask& task, int64_t start, int first, int block_shift) {
  const Query* queries = task.queries;
  for (; start < task.end; start += kSpanTokens, first = 0) {
    while (first < task.num_queries && queries[first].visible <= start) ++first;
    if (first == task.num_queries) continue;
    Run run{start, first, first + 1, queries + first};
    for (; run.end < task.num_queries; ++run.end) {
      const Query& next = queries[run.end];
      if (next.visible <= start || !share_span(*run.longest, next, start, block_shift)) break;
      if (next.visible > run.longest->visible) run.longest = &next;
    }
    return run;
  }
  return {};
}

int64_t tokens_in(const Run& run) { return run.longest ? min(run.longest->visible - run.start, kSpanTokens) : 0; }

// Copies short pages, or values that are not whole vectors wide, into the shape that the tiles read.
template <class T>
void stage_span(const Pages<T>& pages, const Run& run, T* staging, Span<T>& span) {
  const int head_dim = pages.head_dim, width = span.value_width, depth = kDepth<T>;
  span.values_offset = kSpanTokens * width;
  for (int at = 0; at < tokens_in(run); at += pages.page_tokens) {
    const int page = at / kPageTokens, token = at % kPageTokens;
    T* keys = staging + page * kPageTokens * width;
    span.keys[page] = span.upcoming_keys[page] = keys;
    if (!token) {
      __builtin_memset(keys, 0, kPageTokens * width * sizeof(T));
      __builtin_memset(keys + span.values_offset, 0, kPageTokens * width * sizeof(T));
    }
    const T* source = pages.keys_at(run.longest->table, run.start + at);
    for (int i = 0; i < head_dim; i += depth) {
      for (int t = 0; t < pages.page_tokens; ++t) {
        __builtin_memcpy(keys + i * kPageTokens + pages.key_index(token + t),
                         source + i * pages.page_tokens + pages.key_index(t), depth * sizeof(T));
      }
    }
    T* values = keys + span.values_offset + (token & -depth) * width + token % depth;
    source += pages.values_offset;
    if (pages.value_depth < depth) {
      for (int i = 0; i < head_dim; ++i) values[i * depth] = source[i];
      continue;
    }
    for (int t = 0; t < pages.page_tokens; t += depth) {
      __builtin_memcpy(values + t * width, source + t * head_dim, depth * head_dim * sizeof(T));
    }
  }
}

template <class T>
void locate_span(const Pages<T>& pages, const Run& run, const Pages<T>& upcoming_pages, const Run& upcoming,
                 Span<T>& span) {
  span.values_offset = pages.values_offset;
  for (int page = 0, at = 0; at < tokens_in(run); ++page, at += kPageTokens) {
    span.keys[page] = pages.keys_at(run.longest->table, run.start + at);
    span.upcoming_keys[page] = at < tokens_in(upcoming)
                                   ? upcoming_pages.keys_at(upcoming.longest->table, upcoming.start + at)
                                   : span.keys[page] + span.values_offset;
  }
}

bool needs_staging(const Cache& cache) { return cache.block_size < kPageTokens || cache.head_dim % kLanes; }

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

// Folds in the segment that starts at `begin`, for a query that sees some of it.
void merge(Softmax& total, const Softmax& segment, int64_t begin, int width) {
  if (!begin) return copy(total, segment, width);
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

  void finish(const Softmax& total, const Query& query, int head) const {
    const int head_dim = call.cache.head_dim;
    const float factor = query.visible ? 1 / sum_of(total.weight_sums) : 0;
    float result[kMaxHeadDim];
    for (int i = 0; i < head_dim; i += kLanes) {
      store(result + i, query.visible ? load(total.weighted_values + i) * factor : Floats{});
    }
    if (call.packed_output) return call.packed_output->put(query.output_row, head * head_dim, result, head_dim);
    narrow(result, row_at(call.output, query.output_row, head * head_dim), call.output.dtype, head_dim);
  }

  void end_segment(const AttentionTask& task, int64_t begin) const {
    const int head_dim = call.cache.head_dim;
    for_each_row(task, [&](int64_t r, const Query& query, int head) {
      AttentionRow& row = rows[r];
      if (task.partial >= 0) return copy(partials[task.partial * group_heads + r], row.segment, head_dim);
      if (!begin && query.visible <= kSegmentTokens) return finish(row.segment, query, head);
      if (query.visible <= begin) return;
      merge(row.total, row.segment, begin, head_dim);
      if (query.visible <= begin + kSegmentTokens) finish(row.total, query, head);
    });
  }

  // `next` is the task that this thread will probably get after this one.
  template <class T>
  void attend(const AttentionTask& task, const AttentionTask* next) const {
    using Operand = typename Product<T>::Operand;
    const int head_dim = call.cache.head_dim;
    for_each_row(task, [&](int64_t r, const Query& query, int head) {
      rows[r].visible = query.visible;
      const void* source = head_at(call.query, query.token, head);
      Operand* target = reinterpret_cast<Operand*>(rows[r].query);
      if (call.query.dtype == Dtype::float32) return convert(static_cast<const float*>(source), target, head_dim);
      convert(static_cast<const T*>(source), target, head_dim);
    });

    const Pages<T> pages(call.cache, task.kv_head);
    Span<T> span;
    span.head_dim = head_dim;
    span.value_width = round_up(head_dim, kLanes);
    Run run = find_run(task, task.begin, 0, pages.block_shift);
    int64_t begin = task.begin;
    do {
      for_each_row(task, [&](int64_t r, const Query&, int) { clear(rows[r].segment, head_dim); });
      while (run.longest && run.start < begin + kSegmentTokens) {
        const Run following = find_run(task, run.start, run.end, pages.block_shift);
        if (needs_staging(call.cache)) {
          stage_span(pages, run, static_cast<T*>(staging), span);
        } else if (following.longest || !next) {
          locate_span(pages, run, pages, following, span);
        } else {
          const Run next_first = find_run(*next, next->begin, 0, pages.block_shift);
          locate_span(pages, run, Pages<T>(call.cache, next->kv_head), next_first, span);
        }
        span.start = run.start;
        attend_to_span(rows + run.first * group_heads, (run.end - run.first) * group_heads, span, call.scale);
        run = following;
      }
      end_segment(task, begin);
      begin += kSegmentTokens;
    } while (begin < task.end);
  }

  void merge_partials(const AttentionTask& task) const {
    for_each_row(task, [&](int64_t r, const Query& query, int head) {
      const Softmax* segment = partials + task.partial * group_heads + r;
      for (int64_t begin = 0; begin < query.visible; begin += kSegmentTokens) {
        merge(rows[r].total, *segment, begin, call.cache.head_dim);
        segment += task.num_queries * group_heads;
      }
      finish(rows[r].total, query, head);
    });
  }
};

}  // namespace

Attention::Attention(Resources resources, const AttentionPlan& plan, const Cache& cache, int num_heads)
    : group_heads_(num_heads / cache.num_kv_heads),
      rows_(resources.scratch, resources.num_threads, int64_t(plan.max_group_queries) * group_heads_),
      staged_spans_(resources.scratch, resources.num_threads,
                    needs_staging(cache) ? 2 * kSpanTokens * round_up(cache.head_dim, kLanes) : 0),
      partials_(static_cast<Softmax*>(resources.scratch.take(plan.num_partials * group_heads_ * sizeof(Softmax)))) {}

void Attention::run(Worker& worker, const AttentionCall& call) const {
  const AttentionPlan& plan = call.plan;
  const TaskRunner runner{call, group_heads_, rows_[worker.index], staged_spans_[worker.index], partials_};
  worker.for_each(plan.num_tasks, [&](int64_t i) {
    const AttentionTask* next = i + 1 < plan.num_tasks ? &plan.tasks[i + 1] : nullptr;
    with_type(call.cache.dtype, [&](auto type) { runner.attend<decltype(type)>(plan.tasks[i], next); });
  });
  worker.for_each(plan.num_merges, [&](int64_t i) { runner.merge_partials(plan.merges[i]); });
}

void attention(Resources resources, Heads query, int num_heads, const AttentionPlan& plan, const Cache& cache,
               float scale, Rows output) {
  int64_t num_positions = 0;
  for (int64_t i = 0; i < plan.num_tasks; ++i) {
    num_positions += (plan.tasks[i].end - plan.tasks[i].begin) * plan.tasks[i].num_queries;
  }
  resources.num_threads = threads_for(num_positions * 2 * cache.head_dim, resources.num_threads);
  const Attention kernel(resources, plan, cache, num_heads);
  run_team(resources.num_threads,
           [&](Worker& worker) { kernel.run(worker, {query, plan, cache, scale, output, nullptr}); });
}

}  // namespace hf_paged::HF_PAGED_ISA
