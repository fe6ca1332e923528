"""Checks by programs that the default tests do not need."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.byte_model import byte_model, byte_tokenizer, stock_text
from tests.server.live import serving
from tests.server.lora import save_adapters, with_adapters

pytestmark = pytest.mark.slow


def test_schemathesis_finds_no_server_error(tmp_path):
    pytest.importorskip("schemathesis")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[-1].content[-20:] }}:"  # Any role passes, so requests reach the engine.
    model = byte_model()
    adapters = with_adapters(model, save_adapters(tmp_path, "0", "1")[0])  # Names that a fuzzer soon tries.
    # Most of the valid requests set no length, so they run to this limit, one after another.
    with serving(model, tokenizer, max_total_tokens=32, **adapters) as server:
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
        options = ["--checks", "not_a_server_error", "--max-examples", "40", "--seed", "0"]
        options += ["--suppress-health-check", "all", "--request-timeout", "120", "--phases", "coverage,fuzzing"]
        run = subprocess.run(
            [*command, f"{server.url}/api-doc/openapi.json", *options], cwd=tmp_path, capture_output=True, text=True
        )
        print(run.stdout)
        assert run.returncode == 0, run.stdout + run.stderr
        metrics = server.metrics()
    assert metrics["tgi_request_success"] > 50
    # A fault of our own comes out as 424, which schemathesis would let pass.
    assert 'tgi_request_failure{err="generation"}' not in metrics


def test_tgis_own_client(server, stock):
    python = os.environ.get("TEXT_GENERATION_PYTHON")
    if not python:
        pytest.skip("set TEXT_GENERATION_PYTHON to the python of an environment with text-generation 0.7.0")
    script = Path(__file__).with_name("text_generation_client.py")
    expected = stock_text(stock, "Hello", max_new_tokens=20).encode().hex()
    subprocess.run([python, "-I", script, server.url, expected], check=True)
