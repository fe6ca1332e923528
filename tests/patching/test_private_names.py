"""A transformers that has renamed one of its private names gets a fallback, and a warning that names its version."""

import ast
import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import transformers
from transformers import GenerationMixin
from transformers.integrations import moe

import hf_paged
from hf_paged.patching.private_names import ATTRIBUTES, METHODS
from tests.tiny import left_padded, random_prompts, served, stock_model

PACKAGE = Path(hf_paged.__file__).parent
INPUTS = left_padded(random_prompts(7)) | {"max_new_tokens": 4, "repetition_penalty": 1.3}
LISTED = {*METHODS, *(name for names in ATTRIBUTES.values() for name in names)}
PARAMETERS = [(method, name) for method, names in METHODS.items() for name in names.replace("*", "").split()]
# These files list what is known to be harmless. If one of their names changes, they only become more careful.
SAFE_LISTS = {"patching/overrides.py"}
NOT_TRANSFORMERS = {
    *(
        "_ActionsContainer",
        "_ArgumentGroup",
        "_exit",
        "_getframe",
        "_make",
        "_replace",
        "_asdict",
        "_fields",
    ),  # Python's.
    *("_orig_mod", "_torchdynamo_orig_callable", "_is_fsdp_managed_module", "_hf_hook"),  # torch's and accelerate's.
    *("_adapter_names_pre_forward_hook", "_enable_peft_forward_hooks", "_disable_adapters"),  # PEFT's.
    "_adapters_disabled",  # PEFT's too.
    *("_C", "_is_param", "_make_wrapper_subclass"),  # torch's, for a tensor subclass.
    *("_world", "_scaled_dot_product_flash_attention"),  # torch's, on a GPU.
    *("_stock_class", "_plain_class", "_alias_of"),  # Ours.
    *("_bias", "_packed", "_scale", "_zero_point", "_duration", "_STATUS_ALLOC_FAILED"),  # The ends of names.
    "_name_or_path",  # It is theirs, but we only leave it out of a comparison.
}
# Adapters call these methods of single models. Without one the probe fails, and only that model falls back.
PROBED = {"_attn", "_reshape"}
# Only loading and saving quantized models use these, so their loss must not send every model's generation to stock.
# A test here looks for them instead.
FOR_QUANTIZATION = {
    *("_from_config", "_weight_conversions", "_hf_peft_config_loaded", "_is_hf_initialized"),
    *("_commit_hash", "_from_auto", "_from_pipeline"),
}


def private_names_in_use():
    """Each with the file that uses it, leaving out those that the package defines for itself."""
    used, own = {}, set()
    for file in PACKAGE.rglob("*.py"):
        place = file.relative_to(PACKAGE).as_posix()
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute):
                is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
                own.add(node.attr) if is_own else used.setdefault(node.attr, place)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                is_override = place.startswith("patching/") and hasattr(GenerationMixin, node.name)
                used.setdefault(node.name, place) if is_override else own.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                own.add(node.id)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and place not in SAFE_LISTS:
                used.setdefault(node.value, place)
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("transformers"):
                used |= dict.fromkeys([*node.module.split("."), *(alias.name for alias in node.names)], place)
    return {name: place for name, place in used.items() if re.fullmatch(r"_[a-zA-Z]\w*", name) and name not in own}


def test_every_private_name_that_we_use_is_checked():
    torchs = {*dir(torch.nn.Module()), *dir(torch.Tensor), *dir(torch.nn.modules.module)}
    known = LISTED | torchs | NOT_TRANSFORMERS | PROBED | FOR_QUANTIZATION
    used = private_names_in_use()
    unknown = {name: place for name, place in used.items() if name not in known and not name.startswith("_paged")}
    assert unknown == {}, "list transformers' names in patching/private_names.py, and others in NOT_TRANSFORMERS"
    assert {"_sample", "_pad_token_tensor", "_is_user_defined"} <= used.keys()


def test_this_transformers_has_them_all():
    assert torch.equal(served(hf_paged.patch(stock_model()), **INPUTS), stock_model().generate(**INPUTS))


def test_this_transformers_has_those_that_quantization_uses():
    source = inspect.getsource(transformers.modeling_utils) + inspect.getsource(transformers.core_model_loading)
    assert {name for name in FOR_QUANTIZATION if not re.search(rf"\b{name}\b", source)} == set()


def renamed(function, old, new):
    """The function, compiled again from its source with the name changed."""
    plain = inspect.unwrap(function)
    source = re.sub(rf"\b{old}\b", new, textwrap.dedent(inspect.getsource(plain)))
    made = {}
    exec("from __future__ import annotations\n" + source, plain.__globals__, made)
    return made.popitem()[1]


def rename_in(monkeypatch, holder, old):
    """As a release of transformers would: where the name is defined, and wherever the holder's code uses it."""
    new = f"{old}_v2"
    for name, member in list(vars(holder).items()):
        is_static = isinstance(member, staticmethod)
        function = member.__func__ if is_static else member
        if inspect.isfunction(function) and re.search(rf"\b{old}\b", inspect.getsource(inspect.unwrap(function))):
            if name == old:
                monkeypatch.delattr(holder, old)
            monkeypatch.setattr(holder, new if name == old else name, renamed(function, old, new), raising=False)


def assert_falls_back_for(name, **settings):
    paged = hf_paged.patch(stock_model())
    with pytest.warns(UserWarning) as caught:
        for _ in range(2):
            outputs = paged.generate(**INPUTS, **settings)
    assert torch.equal(outputs, stock_model().generate(**INPUTS, **settings))
    (message,) = [str(warning.message) for warning in caught if "hf_paged" in str(warning.message)]
    assert f"transformers {transformers.__version__}" in message
    assert f"`{name}`" in message
    assert (paged.engine.stats().fallbacks, paged.engine.stats().steps) == (2, 0)
    assert f"`{name}`" in hf_paged.explain(paged).reasons[0]
    with pytest.raises(ValueError, match=f"`{name}`"):
        paged.engine.generate([hf_paged.Request([5])])


@pytest.mark.parametrize("name", METHODS)
def test_a_renamed_method(name, monkeypatch):
    rename_in(monkeypatch, GenerationMixin, name)
    loops = transformers.generation.utils.GENERATION_MODES_MAPPING
    for mode in [mode for mode, loop in loops.items() if loop == name]:
        monkeypatch.setitem(loops, mode, f"{name}_v2")
    assert_falls_back_for(name)


@pytest.mark.parametrize(("method", "name"), PARAMETERS)
def test_a_renamed_parameter(method, name, monkeypatch):
    original = getattr(GenerationMixin, method)
    signature = inspect.signature(original)

    def changed(*args, **kwargs):
        return original(*args, **kwargs)

    parameters = [x.replace(name=f"{name}_v2") if x.name == name else x for x in signature.parameters.values()]
    changed.__signature__ = signature.replace(parameters=parameters)
    monkeypatch.setattr(GenerationMixin, method, changed)
    assert_falls_back_for(name)


@pytest.mark.parametrize("name", [name for names in ATTRIBUTES.values() for name in names])
def test_a_renamed_attribute(name, monkeypatch):
    if "_implementation" in name:
        hide_from_us(monkeypatch, transformers.PreTrainedConfig, name)
    elif hasattr(transformers.PreTrainedModel, name):
        hide_from_us(monkeypatch, transformers.PreTrainedModel, name)
    else:
        for holder in (GenerationMixin, transformers.PrefixConstrainedLogitsProcessor, moe):
            rename_in(monkeypatch, holder, name)
    assert_falls_back_for(name)


def hide_from_us(monkeypatch, cls, hidden):
    """Every model reads this one, so it is not renamed. It is gone only for code of this package."""

    def lookup(instance, name, original=cls.__getattribute__):
        if name == hidden and sys._getframe(1).f_globals["__name__"].startswith("hf_paged"):
            raise AttributeError(name)
        return original(instance, name)

    monkeypatch.setattr(cls, "__getattribute__", lookup)


def test_importing_and_patching_survive_the_loss_of_every_method():
    program = f"""
import transformers
for name in {list(METHODS)}:
    delattr(transformers.GenerationMixin, name)
import hf_paged
from tests.tiny import stock_model
print(hf_paged.pipeline, hf_paged.explain(hf_paged.patch(stock_model())))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=PACKAGE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(f"`{name}`" in done.stdout for name in METHODS)
