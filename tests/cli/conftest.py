import json

import pytest

from hf_paged.cli import main
from tests.cli.tiny_checkpoint import save_tiny_checkpoint
from tests.server.byte_model import save_byte_model


@pytest.fixture(scope="session")
def chat_model(checkpoint):
    return checkpoint


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    """An OPT with no chat template."""
    return save_tiny_checkpoint(tmp_path_factory.mktemp("base_model"), "opt", chat_template=None)


@pytest.fixture(scope="session")
def byte_checkpoint(tmp_path_factory):
    """Its tokenizer can spell anything, as a constraint needs."""
    return save_byte_model(tmp_path_factory.mktemp("byte_model"))


@pytest.fixture
def generate(chat_model, tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, on `rows` if given. Returns what it wrote to standard output and error."""
    monkeypatch.chdir(tmp_path)

    def run(*flags, rows=None, model=chat_model, status=0):
        if rows is not None:
            (tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
            flags = (*flags, "--prompts", "in.jsonl")
        capsys.readouterr()
        assert main(["generate", "--model", model, "--max-new-tokens", "8", *flags]) == status
        out, err = capsys.readouterr()
        return [json.loads(line) for line in out.split("\n")[:-1]], err

    return run


@pytest.fixture
def refusal(generate):
    def run(*flags, **arguments):
        answers, err = generate(*flags, **arguments, status=2)
        assert answers == []
        assert err.startswith("hf-paged: error: ")
        assert err.count("\n") == 1
        return err

    return run
