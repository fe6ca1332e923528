"""`--resume` with another model or other settings."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from hf_paged.rows.writing.model_digest import model_digests
from tests.tiny import stock_model

SETTINGS = ("--temperature", "2", "--seed", "3", "--stop-strings", "xx", "--stop-strings", "yy")
RESUME = ("a", "b", "--output", "out", "--resume")


@pytest.fixture
def begun(generate, tmp_path):
    """The output of a job that has answered the first of its two prompts."""
    generate("a", "--output", "out", *SETTINGS)
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        ((*SETTINGS, "--temperature", "1"), "--temperature was 2.0 and is now 1.0"),
        ((*SETTINGS, "--max-new-tokens", "9"), "--max-new-tokens was 8 and is now 9"),
        ((*SETTINGS, "--top-p", "0.5"), "--top-p was not set and is now 0.5"),
        ((*SETTINGS[:2], *SETTINGS[4:]), "--seed was 3 and is now not set"),
        (SETTINGS[:-2], '--stop-strings was ["xx", "yy"] and is now ["xx"]'),
        ((*SETTINGS, "--raw"), "--raw was not set and is now true"),
        ((*SETTINGS, "--template", "{prompt}?"), '--template was not set and is now "{prompt}?"'),
        ((*SETTINGS, "--system", "Hi"), "--system was not set"),
        ((*SETTINGS, "--choices", "a", "b"), "--choices was not set"),
        ((*SETTINGS, "--quantize", "int8", "--kv-cache-dtype", "int8"), 'now "int8"; --kv-cache-dtype was not set'),
        ((*SETTINGS, "--dtype", "bfloat16"), "--dtype was float32 and is now bfloat16"),
    ],
)
def test_other_settings_are_refused(begun, refusal, flags, difference):
    begun.write_bytes(before := begun.read_bytes() + b'{"prompt": "b", "gene')
    assert difference in refusal(*RESUME, *flags)
    assert begun.read_bytes() == before


def test_another_model_is_refused_even_if_every_row_is_answered(begun, refusal, chat_model, base_model):
    for flags in (RESUME, ("a", *RESUME[2:])):
        assert f"--model was {chat_model} and is now {base_model}" in refusal(*flags, *SETTINGS, model=base_model)


def test_a_model_is_known_by_its_files_and_not_its_name(begun, generate, refusal, chat_model):
    shutil.copytree(chat_model, "moved")
    Path("moved/README.md").write_text("This changes no answer.")
    generate(*RESUME, *SETTINGS, model="moved")
    generate("a", "--output", "out", "--overwrite", model="moved")
    stock_model(seed=1).save_pretrained("moved")
    assert "--model moved has changed (see model.safetensors)" in refusal(*RESUME, model="moved")


def test_what_changes_no_answer_may_differ(begun, generate):
    same = (*SETTINGS[:4], *SETTINGS[6:], *SETTINGS[4:6], "--do-sample", "--dtype", "float32")
    _, err = generate(*RESUME, *same, "--max-sequences", "1", "--cache-memory", "1MiB")
    assert "warning" not in err
    assert [json.loads(line)["prompt"] for line in begun.read_text().splitlines()] == ["a", "b"]


@pytest.mark.parametrize("how", ["--overwrite", "--resume"])
def test_a_new_output_gets_a_new_record(begun, generate, refusal, how):
    if how == "--resume":
        begun.unlink()
    generate("a", "--output", "out", how)
    assert "--seed was not set" in refusal(*RESUME, *SETTINGS)
    generate(*RESUME)


def test_a_refused_overwrite_keeps_the_record(begun, generate, refusal):
    refusal("a", "--output", "out", "--overwrite", "--num-return-sequences", "2")
    generate(*RESUME, *SETTINGS)


def test_only_a_file_gets_a_record_and_it_is_hidden(begun, generate, tmp_path):
    generate("a")
    (tmp_path / "device").symlink_to("/dev/null")
    assert "warning" not in generate("a", "--output", "device")[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == [".out.job", "device", "out"]


def test_a_damaged_record_is_named(begun, refusal):
    begun.with_name(".out.job").write_text("{}")
    assert ".out.job is unreadable" in refusal(*RESUME, *SETTINGS)


def test_a_record_that_cannot_be_written_does_not_stop_the_job(generate):
    longest_name = "o" * 255
    assert "--resume cannot check" in generate("a", "--output", longest_name)[1]
    generate("a", "b", "--output", longest_name, "--resume")


def test_a_name_on_the_hub_stands_for_its_cached_files(chat_model, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--some--model", "0" * 40
    shutil.copytree(chat_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert model_digests("some/model") == model_digests(chat_model)
