"""`BatchGenerator` by itself, and under the real `datasets` and Ray."""

import json
import os
import pickle
import runpy
import signal
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from hf_paged import BatchGenerator
from hf_paged.cli import main
from tests.cli.test_generate import stock_answers
from tests.server.byte_model import save_byte_model

EXAMPLES = Path(__file__).parents[2] / "examples"
SETTINGS = {"template": "{id}: {city}", "system": "Hi", "max_new_tokens": 8}


def expected(row, **settings):
    return row | stock_answers(f"<s>[system]Hi</s>[user]{row['id']}: {row['city']}</s>[assistant]", **settings)[0]


def rows_of(columns):
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


@pytest.fixture(scope="module")
def generator(checkpoint):
    return BatchGenerator(checkpoint, dtype="float32", max_sequences=2, **SETTINGS)


def test_columns_come_back_with_stocks_answers(generator):
    batch = {"id": ["007", "8"], "city": ["Rome", "Oslo"]}
    assert rows_of(generator(batch)) == list(map(expected, rows_of(batch)))
    assert list(batch) == ["id", "city"]
    assert generator({"id": [], "city": []}) == {name: [] for name in generator(batch)}


def test_numpys_columns_and_gaps(generator):
    batch = {"id": np.arange(2), "city": np.array(["a", "b"], object), "max_new_tokens": np.array([2, np.nan])}
    answers = generator(batch | {"num_beams": np.ones(2, np.int8)})
    assert answers["id"] is batch["id"]
    assert answers["generated_tokens"] == [2, 8]
    assert answers["beam_score"] == [None, None]  # Another batch of this table may have beams.
    dated = generator({"id": np.array(["2024-01-02"], "datetime64[ns]"), "city": ["a"]})
    assert dated["generated_text"] == [expected({"id": "2024-01-02 00:00:00", "city": "a"})["generated_text"]]


def test_a_bad_batch_leaves_it_usable_and_a_pickle_holds_no_model(generator):
    with pytest.raises(ValueError, match=r'row 0 of the batch: .*"city", but the columns are "id"'):
        generator({"id": [1]})
    with pytest.raises(ValueError, match=r"row 1 of the batch: .*num_return_sequences"):
        generator({"id": [1, 2], "city": ["a", "b"], "num_return_sequences": [1, 2]})
    with pytest.raises(ValueError, match="batched=True"):
        generator({"id": "1", "city": "a"})
    with pytest.warns(UserWarning, match='"max_tokens" is copied'):
        answers = generator(batch := {"id": [1], "city": ["a"], "max_tokens": [1]})
    assert rows_of(answers) == list(map(expected, rows_of(batch)))
    assert len(pickle.dumps(generator)) < 2000


@pytest.mark.parametrize(
    ("settings", "error", "reason"),
    [
        ({"max_new_token": 1}, TypeError, "did you mean 'max_new_tokens'"),
        ({"replicas": 2}, TypeError, "no setting 'replicas'"),
        ({"top_p": 2}, ValueError, "`top_p` must be a number from 0 to 1"),
        ({"regex": "("}, ValueError, "^`regex` is not valid"),
        ({"json_schema": "missing.json"}, FileNotFoundError, "missing.json"),
        ({"max_new_tokens": np.int64(1), "top_k": np.int64(-1)}, ValueError, "`top_k` must be .*, not -1"),
    ],
)
def test_bad_settings_are_refused_before_the_model_is_loaded(settings, error, reason):
    with pytest.raises(error, match=reason):
        BatchGenerator("missing", **settings)


def test_a_seed_gives_the_commands_draws_or_those_of_the_rows_content(checkpoint, capsys):
    assert main(["generate", "--model", checkpoint, "--temperature=2", "--seed=3", "--max-new-tokens=8", *"aab"]) == 0
    commands = list(map(json.loads, capsys.readouterr().out.splitlines()))
    sample = BatchGenerator(checkpoint, temperature=2, seed=3, max_new_tokens=8)
    assert rows_of(sample({"prompt": ["a", "b"]}, [1, 2])) == commands[1:]
    texts = sample({"prompt": list("aab")})["generated_text"]
    assert len(set(texts)) == 3
    assert sample({"prompt": list("ba")})["generated_text"] == [texts[2], texts[0]]


@pytest.mark.slow
def test_datasets_map(checkpoint):
    from datasets import Dataset

    rows = [{"id": number, "city": "Rome"} for number in range(7)]
    generator = BatchGenerator(checkpoint, **SETTINGS)
    for options in ({"batch_size": 3}, {"with_indices": True}, {"num_proc": 2}):
        assert Dataset.from_list(rows).map(generator, batched=True, **options).to_list() == list(map(expected, rows))


@pytest.fixture(scope="module")
def local_ray():
    with pytest.MonkeyPatch.context() as patch, TemporaryDirectory() as folder:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system this keeps Ray to the loopback address.
        patch.setenv("PYTHONPATH", str(EXAMPLES.parent))
        # Without this file Ray asks the cloud providers' metadata services where it runs, even with statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("HOME", folder)
        import ray

        assert ray.util.get_node_ip_address() == "127.0.0.1"
        ray.init(
            address="local",
            num_cpus=3,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        yield ray
        ray.shutdown()


class Mortal(BatchGenerator):
    """Waits until two workers are at work. The first to have answered a second batch is killed before it returns it."""

    def __init__(self, folder, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.folder, self.num_calls = folder, 0

    def __call__(self, batch):
        (self.folder / f"worker {os.getpid()}").touch()
        while len(list(self.folder.glob("worker *"))) < 2:
            time.sleep(0.1)
        answers = super().__call__(batch)
        self.num_calls += 1
        if self.num_calls == 2 and not (self.folder / "killed").exists():
            (self.folder / "killed").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        return answers


@pytest.mark.slow
def test_ray_loses_no_row_with_a_worker(local_ray, checkpoint, tmp_path):
    rows = [{"id": number, "city": "Rome"} for number in range(32)]
    answers = local_ray.data.from_items(rows, override_num_blocks=8).map_batches(
        Mortal,
        fn_constructor_args=[tmp_path, checkpoint],
        fn_constructor_kwargs=SETTINGS,
        batch_size=4,
        compute=local_ray.data.ActorPoolStrategy(size=2),
        num_cpus=1,
    )
    assert sorted(answers.take_all(), key=lambda row: row["id"]) == list(map(expected, rows))
    assert (tmp_path / "killed").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table_datasets", "table_ray"])
def test_the_examples(name, tmp_path, monkeypatch, capsys, request):
    if name == "table_ray":
        request.getfixturevalue("local_ray")
    else:
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(sys, "argv", [name, save_byte_model(tmp_path / "model")])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    lines = [line.partition(": ") for line in capsys.readouterr().out.splitlines()]
    labelled = {product for product, _, label in lines if label in ("positive", "negative")}
    assert labelled == {"Kettle", "Desk lamp", "Headphones", "Backpack"}
