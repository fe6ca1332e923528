"""Forwarded names, `enable()` and `hf-paged run`."""

import pickle
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, pipeline

import hf_paged
from hf_paged import PagedConfig
from hf_paged.cli import main
from tests.tiny import assert_matches_stock, random_prompts, stock_model

PROMPTS = random_prompts(3, 7)
GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}


@pytest.fixture(autouse=True)
def stock_afterwards(monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    hf_paged.disable()


class Shouting(hf_paged.LlamaForCausalLM):
    pass


def test_transformers_names_are_forwarded():
    from hf_paged import GenerationConfig, TextStreamer, integrations, logging, models

    assert (GenerationConfig, TextStreamer) == (transformers.GenerationConfig, transformers.TextStreamer)
    assert (logging, hf_paged.T5Model) == (transformers.logging, transformers.T5Model)
    assert (models.__name__, integrations.__name__) == ("hf_paged.models", "hf_paged.integrations")
    with pytest.raises(ImportError, match="hf_paged"):
        from hf_paged import NoSuchName  # noqa: F401
    assert not hasattr(hf_paged, "_import_structure")


def test_a_forwarded_class_patches_what_it_loads(checkpoint, tmp_path):
    model = hf_paged.LlamaForCausalLM.from_pretrained(checkpoint, paged_config=PagedConfig(block_size=4))
    assert model.engine.config.block_size == 4
    assert_matches_stock(stock_model(), model, PROMPTS, **GREEDY)
    model.save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).architectures == ["LlamaForCausalLM"]
    assert type(hf_paged.unpatch(pickle.loads(pickle.dumps(model)))) is transformers.LlamaForCausalLM
    assert not hasattr(transformers.LlamaForCausalLM.from_pretrained(checkpoint), "engine")


@pytest.mark.filterwarnings("ignore:.*unquantized")
@pytest.mark.parametrize("is_enabled", [False, True])
def test_a_forwarded_class_quantizes(checkpoint, is_enabled):
    if is_enabled:
        hf_paged.enable()
    classes = hf_paged.LlamaForCausalLM, hf_paged.AutoModelForCausalLM
    ours, expected = (cls.from_pretrained(checkpoint, quantize="int8")(torch.tensor(PROMPTS[:1])) for cls in classes)
    assert ours.logits.equal(expected.logits)
    assert not ours.logits.equal(stock_model()(torch.tensor(PROMPTS[:1])).logits)


def test_a_forwarded_class_stands_for_stocks():
    cls, stock = hf_paged.LlamaForCausalLM, stock_model()
    assert isinstance(stock, cls)
    assert issubclass(type(stock), cls)
    assert not isinstance(stock, Shouting | hf_paged.GPT2LMHeadModel)
    assert pickle.loads(pickle.dumps(cls)) is cls
    assert hasattr(cls(stock.config), "engine")
    assert hasattr(hf_paged.GPT2LMHeadModel(stock_model("gpt2").config), "engine")
    forward = type(stock).forward
    with mock.patch.object(cls, "forward", lambda _: "replaced"):
        assert stock() == "replaced"
    assert type(stock).forward is forward


def test_a_subclass_of_a_forwarded_class_loads_as_itself(checkpoint):
    model = pickle.loads(pickle.dumps(Shouting.from_pretrained(checkpoint)))
    assert isinstance(model, Shouting)
    assert_matches_stock(stock_model(), model, PROMPTS, **GREEDY)
    with pytest.raises(ValueError, match="tp_size"):
        Shouting.from_pretrained(checkpoint, tp_size=2)


def test_enable_patches_causal_models_until_disable(checkpoint):
    before = vars(transformers.PreTrainedModel)["from_pretrained"], sys.meta_path[:]
    hf_paged.enable()
    hf_paged.enable(PagedConfig(block_size=4))
    for cls in (AutoModelForCausalLM, transformers.LlamaForCausalLM, hf_paged.AutoModelForCausalLM):
        model, _ = cls.from_pretrained(checkpoint, output_loading_info=True)
        assert model.engine.config.block_size == 4
    own = hf_paged.AutoModelForCausalLM.from_pretrained(checkpoint, paged_config=PagedConfig(block_size=8))
    assert own.engine.config.block_size == 8
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not hasattr(transformers.AutoModel.from_pretrained(checkpoint), "engine")
    hf_paged.disable()
    assert (vars(transformers.PreTrainedModel)["from_pretrained"], sys.meta_path) == before
    assert not hasattr(AutoModelForCausalLM.from_pretrained(checkpoint), "engine")
    assert type(pipeline("text-generation", checkpoint)) is transformers.TextGenerationPipeline
    assert_matches_stock(stock_model(), model, PROMPTS, **GREEDY)


def test_an_enabled_pipeline_batches_a_list_and_waits_for_a_generator(checkpoint):
    texts = ["one", "two", "three"]
    expected = pipeline("text-generation", checkpoint)(texts, **GREEDY)
    hf_paged.enable(PagedConfig(speculation="off"))
    pipe = pipeline("text-generation", checkpoint)
    assert pipe(texts, **GREEDY) == expected
    assert pipe.model.engine.stats().steps == 5
    answers = []

    def each_after_the_last_answer():
        for count, text in enumerate(texts):
            assert len(answers) == count
            yield text

    for answer in pipe(each_after_the_last_answer(), **GREEDY):
        answers.append(answer)
    assert answers == expected
    ours = hf_paged.pipeline("text-generation", checkpoint)
    assert list(ours((text for text in texts), **GREEDY)) == expected
    assert ours.model.engine.stats().steps == 5


PROGRAM = """
import sys, its_neighbour
from transformers import AutoModelForCausalLM
print(__name__, sys.argv[2:], hasattr(AutoModelForCausalLM.from_pretrained(sys.argv[1]), "engine"))
sys.exit(7)
"""


@pytest.mark.parametrize("as_module", [False, True])
def test_run_passes_arguments_and_the_exit_status(checkpoint, tmp_path, monkeypatch, capsys, as_module):
    (tmp_path / "their_program.py").write_text(PROGRAM)
    (tmp_path / "its_neighbour.py").touch()
    monkeypatch.chdir(tmp_path if as_module else tmp_path.parent)
    program = ["-m", "their_program"] if as_module else [str(tmp_path / "their_program.py")]
    with pytest.raises(SystemExit) as ending:
        main(["run", *program, checkpoint, "--help", "-m", "--", "--version"])
    del sys.modules["its_neighbour"]
    assert (ending.value.code, capsys.readouterr().out) == (7, "__main__ ['--help', '-m', '--', '--version'] True\n")


@pytest.mark.parametrize(
    ("command", "mention"), [([], "name the program"), (["nowhere.py"], "no file"), (["-m", "nowhere.py"], "no module")]
)
def test_run_names_a_missing_program(command, mention, capsys):
    assert main(["run", *command]) == 2
    assert mention in capsys.readouterr().err


def test_run_shows_a_programs_broken_pipe_as_python_does(tmp_path, capsys):
    (tmp_path / "program.py").write_text("raise BrokenPipeError('its own')")
    assert main(["run", str(tmp_path / "program.py")]) == 1
    assert "BrokenPipeError: its own" in capsys.readouterr().err


def test_run_lets_the_program_set_its_environment_before_transformers_reads_it(checkpoint, tmp_path):
    (tmp_path / "program.py").write_text(
        "import sys\n"
        "assert not {'torch', 'transformers', 'huggingface_hub'} & sys.modules.keys()\n"
        "from transformers import pipeline\n"
        "pipe = pipeline('text-generation', sys.argv[1])\n"
        "pipe(['a', 'b'], max_new_tokens=1)\n"
        "print(pipe.model.engine.stats().steps)\n"
        "1 / 0\n"
    )
    command = [sys.executable, "-m", "hf_paged", "run", tmp_path / "program.py", checkpoint]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "1\n"), done.stderr
    assert "ZeroDivisionError" in done.stderr
