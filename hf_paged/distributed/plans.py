"""Reading a model's `tp_plan`. It says which sublayers to split, and every rank holds the other modules whole."""

import re
from collections import defaultdict
from typing import Any

from torch import nn

from hf_paged.distributed.partition import ALIGNMENT
from hf_paged.distributed.sublayers import CannotSplit, Plan, Splitter, experts_layout, is_attention
from hf_paged.ops.quantized import GROUP_COLUMNS

# OPT has no plan of its own.
_OPT = {
    f"model.decoder.layers.*.{name}": style
    for style, names in (
        ("colwise", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "fc1")),
        ("rowwise", ("self_attn.out_proj", "fc2")),
    )
    for name in names
}
# These leave a module whole, and only say how transformers should treat its inputs and gradients.
_WHOLE_STYLES = ("replicated_with_grad_allreduce", "replicate", "local_params", "mla_kv_a_proj")


def plan_split(model: Any, rank: int, num_ranks: int, is_quantized: bool = False) -> Plan:
    """Raises ValueError, with the cause and the remedy, for a model that cannot be split. It needs no weights."""
    try:
        return _plan(model, Splitter(rank, num_ranks, GROUP_COLUMNS if is_quantized else ALIGNMENT))
    except CannotSplit as cause:
        raise ValueError(f"hf_paged cannot shard {type(model).__name__}, since {cause}; use tp_size=1") from None


def _plan(model: Any, splitter: Splitter) -> Plan:
    decoder = model.get_decoder()  # An image tower stays whole.
    _check_for_states(model, decoder)
    sublayers = _sublayers(model, decoder)
    if not any(map(is_attention, sublayers)):
        raise CannotSplit("it has no tp_plan that splits its attention")
    # Attention first, since its heads are what usually limits the number of ranks.
    for module, styles in sorted(sublayers.items(), key=lambda item: not is_attention(item[0])):
        if is_attention(module):
            splitter.split_attention(module, styles)
        elif not experts_layout(module):
            splitter.split_mlp(module, styles, is_known=model.config.model_type == "opt")
    # Newer plans leave the experts to expert parallelism. They are most of the weights, so they are split all the same.
    for module in decoder.modules():
        if layout := experts_layout(module):
            splitter.split_experts(module, layout)
    splitter.split_vocabulary(model.get_input_embeddings(), model.get_output_embeddings())
    return splitter.plan


def _sublayers(model: Any, decoder: nn.Module) -> dict[nn.Module, dict[str, str]]:
    """The modules whose children or parameters the plan splits, and the style of each of those by its name."""
    styles = _OPT if model.config.model_type == "opt" else model.tp_plan or {}
    inside = set(decoder.modules())
    found: dict[nn.Module, dict[str, str]] = defaultdict(dict)
    for path, module in model.named_modules():
        prefix = re.sub(r"\.\d+\b", ".*", path)
        for name, part in (module._modules | module._parameters).items() if module in inside else ():
            style = styles.get(f"{prefix}.{name}")
            is_split_elsewhere = isinstance(part, nn.Embedding) or experts_layout(part)
            if style and style not in _WHOLE_STYLES and part is not None and not is_split_elsewhere:
                found[module][name] = style
    return found


def _check_for_states(model: Any, decoder: nn.Module) -> None:
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    states = [kind for kind in kinds if re.search("linear|mamba|conv|recurrent|hybrid", kind)]
    states += ["convolution" for module in decoder.modules() if isinstance(module, nn.Conv1d)]
    if states:
        raise CannotSplit(f"its {states[0]} layers keep a recurrent state")
