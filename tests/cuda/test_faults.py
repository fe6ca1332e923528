"""The emulated tests catch faults planted in the kernels, and AddressSanitizer finds none in the real ones."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.cuda.building import BUILD, ROOT, ninja_build
from tests.cuda.emulation import LIBRARY_VARIABLE, build_emulated

pytestmark = [pytest.mark.slow, pytest.mark.cuda_emulated]

WRONG_RESULT = "Tensor-likes are not close"
# The sanitizer cannot follow the fibers' stacks, so it watches the heap, where all tensors lie.
SANITIZE = ["-fsanitize=address", "--param=asan-stack=0", "-g1"]


class Mutation(NamedTuple):
    file: str  # Under csrc/cuda.
    old: str
    new: str
    tests: str  # Selects those that must notice.
    symptom: str = WRONG_RESULT


MMA, GENERAL = "kernels/attention_mma.cuh", "kernels/attention_general.cuh"
TILES, MERGE, WORK = "kernels/attention_tiles.cuh", "kernels/attention_merge.cuh", "kernels/attention_work.cuh"
SCORES, CACHE, ROWWISE = "kernels/attention_scores.cuh", "kernels/cache.cuh", "kernels/rowwise.cuh"
GROUPED, DELTA = "kernels/grouped_linear.cuh", "kernels/delta_rule.cuh"
LAYOUT, QUANTIZED, CODES = "kernels/layout.cuh", "kernels/quantized_linear.cuh", "kernels/codes.cuh"
LINEAR, ACTIVATIONS = "kernels/linear.cuh", "kernels/activations.cuh"
STORE_SPLIT = "store_floats(state + feature, merged.values);"
ADD_SINK = "merged.weight_sum += exp2f(params.scoring.sinks[work.head(row)] * kLog2E - merged.max_score);"

MUTATIONS = {
    "barrier_after_keys": Mutation(MMA, "__syncthreads();  // The keys", "//", "several_tiles"),
    "barrier_after_values": Mutation(MMA, "__syncthreads();  // The values", "//", "several_tiles"),
    "barrier_before_values": Mutation(MMA, "__syncthreads();  // Nobody", "//", "decode_splits"),
    "barrier_before_states": Mutation(MMA, "__syncthreads();  // The states", "//", "several_tiles"),
    "barrier_before_merge": Mutation(MERGE, "__syncthreads();", "", "decode_splits"),
    "barrier_in_norm": Mutation(ROWWISE, "__syncthreads();", "", "test_norms"),
    "barrier_for_some": Mutation(MERGE, "__syncthreads();", "if (threadIdx.x) __syncthreads();", "mix", "diverged"),
    "wait_for_keys": Mutation(MMA, "loader.finish_keys(tiles);", "", "mix"),
    "causal_mask": Mutation(SCORES, "work.visible_end(row)", "work.key_end", "mix"),
    "unused_slots_mma": Mutation(TILES, "used ? sizeof(Word) : 0", "sizeof(Word)", "mix"),
    "unused_slots_sm75": Mutation(TILES, "(used ? Word", "(true ? Word", "SM75"),
    "unused_slots_general": Mutation(GENERAL, "is_used = positions[k] < key_end", "is_used = true", "mix"),
    "bound_of_tile_row": Mutation(TILES, "if (feature < kHeadDim) ", "", "several_tiles", "not in shared memory"),
    "unused_splits": Mutation(MERGE, "0), used_splits,", "0), params.num_splits,", "decode_splits"),
    "zeros_for_padding": Mutation(WORK, "blockIdx.z == 0 || ", "", "test_padding"),
    "fragment_layout": Mutation(MMA, "ptx::ldmatrix_transposed(", "ptx::ldmatrix(", "mix"),
    "misaligned_load": Mutation("launch.cuh", "% sizeof(uint4) == 0", "% 2 == 0", "strided_rows", "misaligned address"),
    "shared_memory_limit": Mutation("attention.cu", ", shared_bytes,", ", 2 * shared_bytes,", "head_sizes", "too much"),
    "bfloat16_on_sm75": Mutation("attention.cu", "compiled_arch >= 80", "true", "tensor_cores", "needs sm_80"),
    "wrong_device": Mutation("launch.cuh", "make_current(stream.device);", "", "own_cards", "not the current device"),
    "window_one_too_long": Mutation(WORK, "position + 1 - scoring.window", "position - scoring.window", "window-70"),
    "chunk_ignored": Mutation(WORK, "max(in_window, in_chunk)", "in_window", "chunk-80"),
    "freed_blocks_mma": Mutation(WORK, "first_visible(params.scoring, work.position(0))", "0", "window-5 and float16"),
    "window_of_last_row": Mutation(WORK, "work.position(0)", "work.position(work.num_rows - 1)", "window-5"),
    "window_mask": Mutation(SCORES, "key_position(i) >= visible_begin && ", "", "window-16"),
    "window_of_last_row_general": Mutation(GENERAL, "scorers_[0]", "scorers_[kWarpRows - 1]", "window-5"),
    "window_in_merge": Mutation(MERGE, " - first_visible(params.scoring, context_len - 1)", "", "long_context"),
    "scale_inside_cap": Mutation(SCORES, "scale = scoring.soft_cap;", "", "variants and cap"),
    "alibi_of_first_head": Mutation(SCORES, "work.head(row)", "work.head(0)", "alibi"),
    "alibi_from_split_end": Mutation(SCORES, "(i) - position)", "(i) - visible_end + 1)", "long_context"),
    "sink_in_base_e": Mutation(MERGE, "head) * kLog2E", "head)", "sinks"),
    "sink_in_every_split": Mutation(MERGE, STORE_SPLIT, ADD_SINK + STORE_SPLIT, "long_context and sinks"),
    "values_after_narrow_keys": Mutation(
        TILES, "start<kKeyDim, kValueDim>", "start<kValueDim, kValueDim>", "wide_keys"
    ),
    "team_for_keys_only": Mutation(GENERAL, "max(key_dim_, value_dim_)", "key_dim_", "different_widths"),
    "tiles_larger_than_states": Mutation(
        "attention.cu", "std::max(state_bytes, pass.variant.tile_bytes)", "state_bytes", "wide_keys", "shared memory"
    ),
    "rope_partner": Mutation(CACHE, "angle + args.num_angles", "angle + args.cache.key_dim / 2", "partial_rope"),
    "rope_pack": Mutation(
        "cache.cu", "args.num_angles % kRotaryPack == 0", "true", "partial_rope", "misaligned address"
    ),
    "size_of_first_layer": Mutation(CACHE, "block_bytes[blockIdx.y]", "block_bytes[0]", "copy_of_more"),
    "sizes_of_later_layers": Mutation("cache.cu", "begin() + first", "begin()", "copy_of_more"),
    "weight_offset": Mutation(ROWWISE, " + args.weight_offset", "", "an_offset"),
    "gelu_for_gelu_tanh": Mutation(ACTIVATIONS, "== Activation::kGelu)", ">= Activation::kGelu)", "test_activate"),
    "partner_without_norm": Mutation(CACHE, "normalize(other, partner);", "", "head_norms"),
    "barrier_in_linear": Mutation(LINEAR, "__syncthreads();", "", "linears_of_one"),
    "column_of_later_parts": Mutation(LINEAR, "first_column_ += args", "first_column_ = args", "linears_of_one"),
    "inputs_past_the_end": Mutation(LINEAR, "if (input(step) < in_features) left", "left", "linears_of_one"),
    "empty_groups": Mutation(LAYOUT, "[middle] <= row", "[middle] < row", "grouped_linear"),
    "tiles_of_a_group": Mutation(GROUPED, "(row - args.group_starts[expert]) %", "row %", "grouped_linear"),
    "barrier_in_grouped_linear": Mutation(GROUPED, "__syncthreads();", "", "grouped_linear"),
    "sign_of_codes": Mutation(CODES, "(power | sign)", "power", "quantized_linear"),
    "zeros_of_first_group": Mutation(
        QUANTIZED, "index(weights.zeros) + group", "index(weights.zeros)", "quantized_linear"
    ),
    "barrier_in_quantized_linear": Mutation(QUANTIZED, "__syncthreads();", "", "quantized_linear"),
    "tiles_of_a_quantized_group": Mutation(
        QUANTIZED, "(index - args.group_starts[expert]) %", "index %", "quantized_experts"
    ),
    "scale_of_the_key_for_values": Mutation(TILES, "scales[kFirstPart > 0]", "scales[0]", "int8_cache"),
    "unused_slots_int8": Mutation(TILES, "is_used = position < key_end_", "is_used = true", "int8_cache"),
    "scale_rounded_down": Mutation(
        CACHE, "(exact + 0xffff)", "exact", "int8_cache_holds", "Tensor-likes are not equal"
    ),
    "codes_in_blocks_of_one": Mutation(LAYOUT, "block_size_ > 1", "true", "int8_cache_of", "misaligned address"),
    "barrier_after_staging": Mutation(DELTA, "__syncthreads();  // The tokens", "//", "delta_rule"),
    "barrier_before_staging": Mutation(DELTA, "__syncthreads();  // Nobody", "//", "new_states"),
    "decay_before_correction": Mutation(DELTA, "token.decay * dot(", "dot(", "delta_rule"),
    "shared_key_heads": Mutation(
        DELTA, "head / (args.value.num_heads / args.key.num_heads)", "head % args.key.num_heads", "delta_rule"
    ),
}

# These change no result.
STRAY_READS = {
    "bound_of_block_table": Mutation(GENERAL, "min(positions[k], key_end - 1)", "positions[k]", "test_block_sizes"),
    "bound_of_queries": Mutation(WORK, "min(row, num_rows - 1)", "row", "test_head_sizes"),
    "bound_of_outputs": Mutation(
        GROUPED, "min(first_output + j, args.weights.out_features - 1)", "first_output + j", "grouped_linear"
    ),
}


def mutated_sources(name, mutation):
    """A copy of csrc/cuda. Only files that differ are written, so that ninja rebuilds only what they reach."""
    original, csrc = ninja_build.CSRC / "cuda", BUILD / name / "csrc"
    texts = {path.relative_to(original): path.read_text() for path in original.rglob("*.*")}
    if mutation:
        assert texts[Path(mutation.file)].count(mutation.old) == 1
        texts[Path(mutation.file)] = texts[Path(mutation.file)].replace(mutation.old, mutation.new)
    for path, text in texts.items():
        target = csrc / "cuda" / path
        target.parent.mkdir(parents=True, exist_ok=True)
        if not target.exists() or target.read_text() != text:
            target.write_text(text)
    return csrc


def run_tests(library, tests, **environment):
    """Run test_emulated.py on this library up to the first failure, in a process that is free to crash."""
    command = [sys.executable, "-m", "pytest", "-xqs", "--tb=short", "-p", "no:cacheprovider", "-k", tests]
    environment = {**os.environ, LIBRARY_VARIABLE: str(library), **environment}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run([*command, "tests/cuda/test_emulated.py"], cwd=ROOT, env=environment, **options)


def run_sanitized(mutation=None):
    # The sanitizer looks for the C++ runtime as it starts, and Python does not link one.
    runtimes = [
        subprocess.check_output([*ninja_build.CXX, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not os.path.isabs(runtimes[0]):
        pytest.skip("the compiler has no libasan")
    library = build_emulated("sanitized", mutated_sources("sanitized", mutation), SANITIZE)
    tests = mutation.tests if mutation else ""
    return run_tests(library, tests, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")


@pytest.mark.parametrize("mutation", MUTATIONS.values(), ids=MUTATIONS)
def test_a_planted_fault_fails_a_test(mutation):
    run = run_tests(build_emulated("mutant", mutated_sources("mutant", mutation)), mutation.tests)
    assert run.returncode == pytest.ExitCode.TESTS_FAILED, run.stdout
    assert mutation.symptom in run.stdout


@pytest.mark.parametrize("mutation", STRAY_READS.values(), ids=STRAY_READS)
def test_the_sanitizer_finds_a_planted_stray_read(mutation):
    assert "AddressSanitizer: heap-buffer-overflow" in run_sanitized(mutation).stdout


def test_the_sanitizer_finds_nothing_in_the_kernels():
    run = run_sanitized()
    assert run.returncode == pytest.ExitCode.OK, run.stdout
