"""lm-eval's own command line and `hf` backend, under `hf-paged run`."""

import json
import runpy
import sys

import pytest

import hf_paged
from hf_paged.cli import main
from hf_paged.patching.generation import PagedGeneration

pytestmark = pytest.mark.slow

QUESTIONS = ["Two and two?", "Name a colour.", "Once upon a time there was", "x", "The capital of Peru is"]


def test_the_hf_backend_gives_the_same_answers_on_the_engine(checkpoint, tmp_path, monkeypatch):
    data = tmp_path / "questions.jsonl"
    data.write_text("".join(json.dumps({"question": question, "answer": "a"}) + "\n" for question in QUESTIONS))
    task = {
        "task": "questions", "dataset_path": "json", "test_split": "test", "output_type": "generate_until",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")},
        "doc_to_text": "Q: {{question}}\nA:", "doc_to_target": "answer", "metric_list": [{"metric": "exact_match"}],
        "generation_kwargs": {"until": ["e", "T"], "max_gen_toks": 24, "do_sample": False},
    }  # fmt: skip
    (tmp_path / "questions.yaml").write_text(json.dumps(task))

    def arguments(name):
        return [
            "--model", "hf", "--model_args", f"pretrained={checkpoint}", "--device", "cpu", "--batch_size", "3",
            "--tasks", "questions", "--include_path", str(tmp_path), "--log_samples",
            "--output_path", str(tmp_path / name),
        ]  # fmt: skip

    def answers(name):
        (file,) = (tmp_path / name).glob("**/samples_*.jsonl")
        return [json.loads(line)["resps"][0][0] for line in file.read_text().splitlines()]

    models, generate = set(), PagedGeneration._paged_generate
    monkeypatch.setattr(PagedGeneration, "_paged_generate", lambda self, *x: models.add(self) or generate(self, *x))
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "argv", ["lm_eval", *arguments("stock")])
    runpy.run_module("lm_eval", run_name="__main__")
    assert not models
    try:
        assert main(["run", "-m", "lm_eval", *arguments("ours")]) == 0
    finally:
        hf_paged.disable()
    assert answers("ours") == answers("stock")
    assert any(answers("ours"))
    (stats,) = (model.engine.stats() for model in models)
    assert stats.steps > 0
    assert stats.fallbacks == 0
