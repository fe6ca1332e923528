"""The real lm-eval on the example's tasks: our backend, its command and the server against the `hf` backend."""

import copy
import json
from pathlib import Path

import pytest
import torch

import hf_paged
from hf_paged.cli import main
from tests.cli.tiny_checkpoint import tiny_tokenizer
from tests.quantization.models import PAIRS, bits_of, quantized_model, wide_model
from tests.server.live import serving
from tests.tiny import stock_model

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
TEXTS = ["Q: two and two?\nA:", "Name a colour.", "Once upon a time there was a king who had no castle", "x"]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """lm-eval asks the Hub for every model's commit, even a local one's."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("lm_eval.models.huggingface.HFLM.get_model_info", lambda _: {})


def backends(pretrained, **arguments):
    from lm_eval.models.huggingface import HFLM

    from hf_paged.integrations.lm_eval import PagedLM

    return tuple(kind(copy.deepcopy(pretrained), device="cpu", **arguments) for kind in (PagedLM, HFLM))


def responses(model, **options):
    """For each task, all that the model answered: texts and flags, then numbers."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path="examples/tasks", include_defaults=False)
    samples = simple_evaluate(model, tasks=["farm"], task_manager=manager, bootstrap_iters=0, **options)["samples"]
    choices = [pair for sample in samples["farm_choice"] for (pair,) in sample["resps"]]
    exact = [sample["resps"][0][0] for sample in samples["farm_answer"]], [is_greedy for _, is_greedy in choices]
    return exact, [logprob for logprob, _ in choices] + [x["resps"][0][0] for x in samples["farm_perplexity"]]


def instances(kind, arguments):
    from lm_eval.api.instance import Instance

    return [Instance(kind, {}, own, index) for index, own in enumerate(arguments)]


def assert_same_responses(ours, theirs, **options):
    (exact, numbers), (expected_exact, expected) = responses(ours, **options), responses(theirs, **options)
    assert exact == expected_exact
    assert any(exact[0])
    assert numbers == pytest.approx(expected, abs=1e-3)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    import peft

    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(stock_model(), lora).save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return str(folder)


@pytest.mark.parametrize("case", ["plain", "chat", "peft", "short"])
def test_the_numbers_are_the_hf_backends(checkpoint, adapter, case):
    arguments = {"peft": {"peft": adapter}, "short": {"max_length": 20}}.get(case, {})
    ours, theirs = backends(checkpoint, dtype="float32", **arguments)
    assert_same_responses(ours, theirs, num_fewshot=2, apply_chat_template=case == "chat")
    stats = ours.model.engine.stats()
    assert stats.steps > 0
    assert stats.fallbacks == stats.blocks_used == 0


@pytest.mark.parametrize(
    ("arguments", "settings"),
    [
        ({}, {"until": ["e", "TT", ""]}),
        ({}, {"until": "e", "repetition_penalty": 1.5}),
        ({}, {"until": [], "max_length": 60}),
        ({}, {"until": ["e"], "num_beams": 3}),
        ({}, {"until": ["e"], "guidance_scale": 1.5}),
        ({"think_end_token": "T"}, {"until": ["e"]}),
        ({"think_end_token": 50}, {"until": ["e"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:hf_paged falls back")
def test_generation_settings_have_the_hf_backends_effect(arguments, settings):
    ours, theirs = backends(stock_model(), tokenizer=tiny_tokenizer(), **arguments)
    requests = instances("generate_until", [(text, settings | {"max_gen_toks": 30}) for text in TEXTS])
    assert ours.generate_until(requests) == theirs.generate_until(requests)
    assert (ours.model.engine.stats().fallbacks > 0) == ("guidance_scale" in settings)


def test_generation_is_one_batch_that_ends_at_the_stop_strings():
    ours, _ = backends(stock_model(), tokenizer=tiny_tokenizer(), batch_size="auto")
    (free,) = ours.generate_until(instances("generate_until", [(TEXTS[0], {"max_gen_toks": 30})]))
    before = ours.model.engine.stats().steps
    settings = {"until": [free[4:6]], "max_gen_toks": 30}
    assert ours.generate_until(instances("generate_until", [(TEXTS[0], settings)] * 5)) == [free[:4]] * 5
    assert ours.model.engine.stats().steps - before <= 6


def test_virtual_tokens_fall_back_with_a_warning():
    import peft

    tuned = peft.get_peft_model(stock_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    ours, theirs = backends(tuned, tokenizer=tiny_tokenizer())
    requests = instances("loglikelihood", [(text, " yes") for text in TEXTS])
    with pytest.warns(UserWarning, match="virtual tokens"):
        assert ours.loglikelihood(requests) == theirs.loglikelihood(requests)
    assert ours.model.engine.stats().fallbacks == 1


def test_our_own_arguments(checkpoint):
    from hf_paged.integrations.lm_eval import PagedLM

    ours = PagedLM.create_from_arg_string(f"pretrained={checkpoint},device=cpu,cache_memory=1MiB,max_sequences=3")
    assert ours.model.engine.config == hf_paged.PagedConfig(cache_memory="1MiB", max_sequences=3, frozen_weights=True)
    patched = hf_paged.patch(stock_model(), hf_paged.PagedConfig(block_size=4))
    assert PagedLM(patched, tokenizer=tiny_tokenizer()).model.engine.config == hf_paged.PagedConfig(block_size=4)


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_quantized_model_is_the_one_that_from_pretrained_gives(tmp_path, is_saved):
    from hf_paged.integrations.lm_eval import PagedLM

    expected = quantized_model()
    (expected if is_saved else wide_model()).save_pretrained(tmp_path)
    ours = PagedLM(str(tmp_path), tokenizer=tiny_tokenizer(), device="cpu", quantize=None if is_saved else "int4")
    assert bits_of(ours.model) == bits_of(expected)
    answers = ours._loglikelihood_tokens([(None, *pair) for pair in PAIRS])
    assert answers == [(score.logprob, score.is_greedy) for score in expected.engine.score(PAIRS)]


@pytest.mark.parametrize("sending", [{"batch_size": 4}, {"num_concurrent": 3}])
def test_local_completions_gets_the_hf_backends_numbers_from_the_server(checkpoint, sending, monkeypatch):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    _, theirs = backends(checkpoint, dtype="float32")
    model = hf_paged.patch(stock_model(), hf_paged.PagedConfig(frozen_weights=True))
    with serving(model, tiny_tokenizer()) as server:
        arguments = {"model": checkpoint, "base_url": f"{server.url}/v1/completions", "add_bos_token": True}
        ours = LocalCompletionsAPI(**arguments, **sending, max_retries=1)
        assert_same_responses(ours, theirs, num_fewshot=2)
        (greedy,) = theirs.generate_until(instances("generate_until", [(TEXTS[2], {"max_gen_toks": 3})]))
        requests = instances("loglikelihood", [(TEXTS[2], greedy), (TEXTS[2], "zzz")])
        assert [is_greedy for _, is_greedy in ours.loglikelihood(requests)] == [True, False]
        before = model.engine.stats().prefix_hit_tokens
        ours.loglikelihood(instances("loglikelihood", [(TEXTS[2], "other")]))
        assert model.engine.stats().prefix_hit_tokens - before == 48


def test_the_command_writes_the_hf_backends_results(checkpoint, tmp_path, capsys):
    results = []
    for name, flags in (("ours", []), ("theirs", ["run", "--model", "hf"])):
        flags += ["--tasks", "farm", "--include_path", "examples/tasks", "--output_path", str(tmp_path / name)]
        assert main(["eval", *flags, "--model_args", f"pretrained={checkpoint},dtype=float32"]) == 0
        results.append(json.loads(next((tmp_path / name).glob("*/results*.json")).read_text()))
    assert [result["config"]["model"] for result in results] == ["hf-paged", "hf"]
    for task, metrics in results[1]["results"].items():
        numbers = {name: value for name, value in metrics.items() if not isinstance(value, str)}
        assert {name: results[0]["results"][task][name] for name in numbers} == pytest.approx(numbers, rel=1e-4)
    assert "farm_perplexity" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "gpt2"], "pass --model_args pretrained=gpt2"),
        ([], "no model is named"),
        (["--model_args", "pretrained=x,block_size=3"], "block_size must be a power of two"),
        (["--model_args", "pretrained=x,tp_size=2"], "does not shard"),
        (["--model_args", "pretrained=x,delta=y,quantize=int8"], "delta cannot be added"),
    ],
)
def test_a_mistake_gets_one_line(flags, message, capsys):
    assert main(["eval", "--tasks", "examples/tasks/farm_choice.yaml", *flags]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
