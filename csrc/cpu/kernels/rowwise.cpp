#include "cpu/kernels/rowwise.h"

#include "cpu/kernels/activations.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/team.h"

namespace hf_paged::HF_PAGED_ISA {
namespace {

template <class Term>
float mean_of(const float* row, int64_t width, Term term) {
  Floats sum = {};
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) sum += term(load(row + i));
  if (i < width) sum += keep_first(term(load(row + i)), width - i, 0);
  return sum_of(sum) / width;
}

}  // namespace

void normalize(const float* input, int64_t width, const Norm& norm, float* output) {
  const float mean = norm.kind == NormKind::layer ? mean_of(input, width, [](Floats x) { return x; }) : 0;
  const float variance = mean_of(input, width, [=](Floats x) { return (x - mean) * (x - mean); });
  const float factor = 1 / __builtin_sqrtf(variance + norm.eps);
  with_type(norm.dtype, [=](auto type) {
    const auto* weight = static_cast<const decltype(type)*>(norm.weight);
    const auto* bias = static_cast<const decltype(type)*>(norm.bias);
    for (int64_t i = 0; i < width; i += kLanes) {
      Floats x = (load(input + i) - mean) * factor;
      if (weight) x *= load_some(weight + i, width - i) + norm.weight_offset;
      if (bias) x += load_some(bias + i, width - i);
      store_some(output + i, x, width - i);
    }
  });
}

void norm(Resources resources, Rows input, Rows residual, int64_t num_rows, int64_t width, const Norm& weights,
          Rows output, Rows total) {
  const int num_threads = threads_for(num_rows * width, resources.num_threads);
  const ScratchRows<float> buffers(resources.scratch, 2 * num_threads, width);
  run_team(num_threads, [&](Worker& worker) {
    float *values = buffers[2 * worker.index], *addend = buffers[2 * worker.index + 1];
    worker.for_each(num_rows, [&](int64_t row) {
      widen(row_at(input, row), input.dtype, values, width);
      if (residual.data) {
        widen(row_at(residual, row), residual.dtype, addend, width);
        for (int64_t i = 0; i < width; i += kLanes) store(values + i, load(values + i) + load(addend + i));
        // The norm is of the sum as the caller gets it, rounded.
        narrow(values, row_at(total, row), total.dtype, width);
        widen(row_at(total, row), total.dtype, values, width);
      }
      normalize(values, width, weights, values);
      narrow(values, row_at(output, row), output.dtype, width);
    });
  });
}

void activate(Resources resources, Rows input, Activation activation, Rows factor, int64_t num_rows, int64_t width,
              Rows output) {
  run_team(threads_for(num_rows * width, resources.num_threads), [&](Worker& worker) {
    worker.for_each(num_rows, [&](int64_t row) {
      with_type(output.dtype, [&](auto type) {
        using T = decltype(type);
        const T* inputs = static_cast<T*>(row_at(input, row));
        const T* factors = factor.data ? static_cast<T*>(row_at(factor, row)) : nullptr;
        T* outputs = static_cast<T*>(row_at(output, row));
        for (int64_t i = 0; i < width; i += kLanes) {
          const Floats values = activated(load_some(inputs + i, width - i), activation);
          store_some(outputs + i, factors ? values * load_some(factors + i, width - i) : values, width - i);
        }
      });
    });
  });
}

}  // namespace hf_paged::HF_PAGED_ISA
