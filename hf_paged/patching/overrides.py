"""Which of `GenerationMixin`'s methods a model has replaced, and whether the engine would miss the replacement.

The tables list what is known to be safe. A method that is in none of them, such as one that a later transformers adds,
counts as a part of every decoding loop.
"""

from collections.abc import Collection
from functools import lru_cache
from types import FunctionType
from typing import Any, cast

from transformers import GenerationMixin

from hf_paged.models.errors import Unsupported
from hf_paged.patching.pass_through import passes_through

# No decoding loop calls these, or they only choose how to compute the same result.
_IDLE = {
    "adjust_generation_fn", "load_custom_generate", "compute_transition_scores", "generate_batch",
    "init_continuous_batching", "continuous_batching_context_manager", "destroy_cached_continuous_batching_manager",
    "_valid_auto_compile_criteria", "_supports_logits_to_keep", "_supports_default_dynamic_cache",
}  # fmt: skip
# These run before the loop, on the engine too, and all that they make arrives in the loop's arguments.
_PREPARING = {
    "generate", "heal_tokens", "_get_deprecated_gen_repo", "_extract_generation_mode_kwargs",
    "_prepare_generation_config", "_validate_generation_mode", "_validate_model_kwargs", "_validate_generated_length",
    "_prepare_model_inputs", "_maybe_initialize_input_ids_for_generation", "_prepare_special_tokens",
    "_prepare_attention_mask_for_generation", "_prepare_position_ids_for_generation", "_prepare_generated_length",
    "_expand_inputs_for_generation", "_expand_multimodal_outputs", "_supports_mm_encoder_outputs",
    "_maybe_prepare_encoder_kwargs_for_generation", "_prepare_multimodal_encoder_kwargs_for_generation",
    "_prepare_text_encoder_decoder_kwargs_for_generation", "_prepare_encoder_decoder_kwargs_for_generation",
    "_prepare_decoder_input_ids_for_generation",
}  # fmt: skip
# The engine calls what these return, as it does a caller's own processors and criteria.
_MAKING_PROCESSORS = {"_get_logits_processor", "_merge_criteria_processor_list"}
_MAKING_CRITERIA = {"_get_stopping_criteria"}
# The engine replaces these. Each belongs to one loop, so a call that takes another loop is not affected.
_LOOPS = {
    "_sample": {"_sample"},
    "_assisted_decoding": {"_assisted_decoding", "_get_candidate_generator"},
    "_beam_search": {
        "_beam_search", "_flatten_beam_dim", "_unflatten_beam_dim", "_gather_beams", "_check_early_stop_heuristic",
        "_beam_search_has_unfinished_sequences", "_get_top_k_continuations", "_get_running_beams_for_next_iteration",
        "_update_finished_beams", "_reorder_cache",
    },
}  # fmt: skip
# Overrides in transformers' own models that change nothing for text, by the model's folder. Most of them only pass
# images on. Phi's start again when a text outgrows its RoPE, and so does the engine.
_HARMLESS_FOR_TEXT = {
    "prepare_inputs_for_generation": {
        "bamba", "bloom", "ctrl", "ernie4_5_vl_moe", "exaone4_5", "falcon_h1", "falcon_mamba", "gemma3", "gemma4",
        "gemma4_unified", "hunyuan_vl", "hyperclovax_vision_v2", "inkling", "mamba", "mamba2", "minicpm_ocr",
        "minicpmv4_6", "minicpmv4_7", "mllama", "molmo2", "molmo3", "nemotron_h", "openai", "ovis2_5", "phi3",
        "phi4_multimodal", "phimoe", "shieldgemma2", "zamba", "zamba2",
    },
    "_update_model_kwargs_for_generation": {"mllama", "molmo3", "rwkv"},
    "_get_logits_processor": {"molmo3"},
    "_prepare_cache_for_generation": {"molmo3"},
    "_prepare_static_cache": {"mllama"},
}  # fmt: skip
_DECORATORS = ("transformers", "torch", "contextlib")  # The packages whose decorators stock's methods have.


class Overrides:
    """What has been replaced at this moment: in a subclass, on the instance, or by patching transformers' classes."""

    def __init__(self, model: Any) -> None:
        methods = {name for cls in GenerationMixin.__mro__[:-1] for name in _methods_of(cls)} - _IDLE
        methods.add("_reorder_cache")  # Stock has none, but its beam search calls a model's.
        self.names = {
            name
            for cls in type(model).__mro__
            for name in methods & vars(cls).keys()
            if not _is_harmless(vars(cls)[name], name)
        }
        # Stock looks its loops up on the class, so it never calls one that is set on the instance.
        on_instance = (methods - _LOOPS.keys()) & vars(model).keys()
        self._on_instance = {name for name in on_instance if not _is_classes_own(model, name)}
        self.names |= self._on_instance

    @property
    def in_preparation(self) -> set[str]:
        return self.names & _PREPARING

    @property
    def makes_processors(self) -> bool:
        return bool(self.names & _MAKING_PROCESSORS)

    def check(self, loop: str) -> None:
        """Raises `Unsupported` if stock's `loop` would call an override, which the engine would not."""
        other_loops = (names for other, names in _LOOPS.items() if other != loop)
        if missed := self.names.difference(_PREPARING, _MAKING_PROCESSORS, _MAKING_CRITERIA, *other_loops):
            hint = " (prompt tuning sets one)" if "prepare_inputs_for_generation" in self._on_instance else ""
            raise Unsupported(
                f"the model has its own {listed(missed)}{hint}, which only stock's decoding loop calls; "
                "remove the override, or move its work into forward, a logits processor or a stopping criterion"
            )


def listed(names: Collection[str]) -> str:
    return " and ".join(sorted(names))


def _methods_of(cls: type) -> list[str]:
    members = vars(cls).items()
    return [name for name, x in members if name[:2] != "__" and (callable(x) or isinstance(x, classmethod))]


def _is_classes_own(model: Any, name: str) -> bool:
    """PEFT and others undo their change by setting the class's own method on the instance."""
    method = vars(model)[name]
    in_classes = (vars(cls)[name] for cls in type(model).__mro__ if name in vars(cls))
    return getattr(method, "__self__", None) is model and getattr(method, "__func__", None) in in_classes


def _is_harmless(member: Any, name: str) -> bool:
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    if not isinstance(function, FunctionType):
        return False
    if _is_known(function, name):
        return True
    stock = getattr(GenerationMixin, name, None)
    return member is function and stock is not None and passes_through(function, name, stock)


@lru_cache(maxsize=1024)
def _is_known(function: FunctionType, name: str) -> bool:
    """Goes by where the code of the function and of all that it wraps was defined, since `wraps` copies names."""
    homes, layer = [], cast(Any, function)
    while layer is not None:
        homes.append(getattr(layer, "__globals__", {}).get("__name__", ""))
        layer = getattr(layer, "__wrapped__", None)
    if homes[0].startswith("hf_paged."):
        return True
    if any(home.partition(".")[0] not in _DECORATORS for home in homes[:-1]):
        return False
    if homes[-1].startswith("transformers.models."):
        return homes[-1].split(".")[2] in _HARMLESS_FOR_TEXT.get(name, ())
    return bool(homes[-1].startswith("transformers.generation."))
