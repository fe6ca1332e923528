"""`hf-paged serve`."""

import argparse
import json
import os
import socket

import psutil
import pytest

from hf_paged.cli import main
from hf_paged.cli.launch_plan import LaunchPlan
from hf_paged.cli.launcher_flags import add_flags, read_flags
from hf_paged.cli.parsing import UserError
from hf_paged.server import running
from tests.server.byte_model import saying, stock_text
from tests.server.live import launched, read_until, wait_until


def planned(*flags, **environment):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    values, notices = read_flags(parser.parse_args(flags), {"MODEL_ID": "some/model"} | environment)
    return LaunchPlan(values), notices


@pytest.mark.parametrize(
    ("flags", "environment", "address"),
    [
        ([], {}, ("127.0.0.1", 3000)),
        ([], {"HOSTNAME": "3f2a9c1be07d", "PORT": "80"}, ("127.0.0.1", 80)),
        ([], {"HOSTNAME": "0.0.0.0", "PORT": ""}, ("0.0.0.0", 3000)),
        (["--hostname", "::1", "-p", "8080"], {"HOSTNAME": "0.0.0.0", "PORT": "80"}, ("::1", 8080)),
    ],
)
def test_address(flags, environment, address):
    assert planned(*flags, **environment)[0].address == address


def test_flags_reach_the_server_and_the_engine():
    plan, notices = planned(
        *["--max-input-length", "100", "--max-batch-total-tokens", "1000", "--max-batch-prefill-tokens", "64"],
        *["--cors-allow-origin", "http://a.test", "--cors-allow-origin", "http://b.test", "--revision", "v2"],
        MAX_BATCH_SIZE="7",
        PREFIX_CACHING="0",
        DISABLE_GRAMMAR_SUPPORT="true",
        NGROK="false",
        ENV="/etc/shinit",
        LOG_LEVEL="warn,text_generation_router=debug",
        WEIGHTS_CACHE_OVERRIDE="/data",
    )
    config = plan.paged_config(num_gpus=0)
    assert (config.num_blocks, config.max_batch_tokens, config.max_sequences) == (63, 64, 7)
    assert (config.prefix_caching, config.frozen_weights) == (False, True)
    assert (plan.settings["max_input_tokens"], plan.settings["disable_grammar_support"]) == (100, True)
    assert plan.settings["cors_allow_origin"] == ["http://a.test", "http://b.test"]
    assert (plan.where, plan.log_level, notices) == ({"revision": "v2", "cache_dir": "/data"}, 30, [])


def test_flags_that_depend_on_gpus():
    assert planned("--sharded", "true")[0].num_shard(num_gpus=4) == 4
    assert planned()[0].num_shard(num_gpus=4) == 1
    assert planned("--cuda-memory-fraction", "0.5")[0].paged_config(num_gpus=1).cache_memory == 0.45
    with pytest.raises(UserError, match="--sharded false"):
        planned("--sharded", "false", "--num-shard", "2")[0].num_shard(num_gpus=2)
    assert planned("--cuda-graphs", "0")[0].paged_config(num_gpus=1).cuda_graphs is False
    plan, (notice,) = planned("--cuda-graphs", "1,2,4")
    assert plan.paged_config(num_gpus=1).cuda_graphs
    assert "--cuda-graphs has no effect" in notice


def test_quantization_flags():
    plan, _ = planned("--kv-cache-dtype", "int8", QUANTIZE="int4")
    assert (plan.quantize, plan.paged_config(num_gpus=0).kv_cache_dtype) == ("int4", "int8")
    assert planned("--quantize", "eetq")[0].quantize == "int8"


def test_adapters_in_tgis_syntax():
    plan, _ = planned("--lora-adapters", "a/b.1, c/d@v2", "--lora-adapters", "e=/f,g=h/i@v3")
    expected = [("a/b.1", "a/b.1", None), ("c/d", "c/d", "v2"), ("e", "/f", None), ("g", "h/i", "v3")]
    assert [adapter[:3] for adapter in plan.adapters] == expected
    with pytest.raises(UserError, match="cannot be sharded"):
        planned("--lora-adapters", "a/b", "--num-shard", "2")[0].num_shard(num_gpus=2)


@pytest.mark.parametrize(
    ("flags", "environment", "mention"),
    [
        (["--quantize", "awq"], {}, "--quantize cannot be 'awq': it must be one of int8, int4"),
        (["--kv-cache-dtype", "fp8_e5m2"], {}, "one of int8"),
        (["--ngrok"], {}, "--ngrok is not supported"),
        ([], {"LORA_ADAPTERS": "a=b,a=c"}, "two adapters are named 'a'"),
        (["--lora-adapters", "a="], {}, "NAME=PATH"),
        ([], {"MAX_BEST_OF": "two"}, "MAX_BEST_OF cannot be 'two'"),
        ([], {"MODEL_ID": ""}, "--model-id"),
        ([], {"API_KEY": ""}, "api_key is empty"),
        (["--hostname", "my-box"], {}, "--hostname cannot be"),
        (["--port", "70000"], {}, "--port cannot be"),
        (["--dtype", "int8"], {}, "float32"),
        (["--max-input-tokens", "9", "--max-input-length", "9"], {}, "give only one"),
        (["--max-input-tokens", "9", "--max-total-tokens", "9"], {}, "must be below"),
        (["--max-batch-total-tokens", "8", "--max-total-tokens", "9"], {}, "at least --max-total-tokens"),
        (["--tokenizer-config-path", "missing.json"], {}, "--tokenizer-config-path"),
    ],
)
def test_refusals(flags, environment, mention):
    with pytest.raises(UserError, match=mention):
        planned(*flags, **environment)


def test_a_port_that_is_taken(checkpoint, capsys, monkeypatch):
    monkeypatch.setattr(running, "configure_logging", lambda *_: None)
    monkeypatch.delenv("HOSTNAME", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model-id", checkpoint, "--port", str(taken.getsockname()[1])]) == 2
    assert "change --hostname or --port" in capsys.readouterr().err


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_the_command_serves_and_drains_on_sigterm(checkpoint, stock, tmp_path):
    log, template = tmp_path / "log", tmp_path / "tokenizer_config.json"
    template.write_text(json.dumps({"chat_template": "<{{ messages[0].content }}>"}))
    environment = os.environ | {"MODEL_ID": checkpoint, "HOSTNAME": "a-container", "MAX_TOTAL_TOKENS": "300"}
    flags = ["--dtype", "float32", "--json-output", "--max-waiting-tokens", "7", "--tokenizer-config-path", template]
    with launched(log, *flags, environment=environment) as server:
        assert server.get("/info?key=secret").json()["max_total_tokens"] == 300
        assert server.generate(max_new_tokens=8)["generated_text"] == stock_text(stock, "Hello", max_new_tokens=8)
        assert server.ok("/chat_tokenize", messages=[{"role": "user", "content": "a"}])["templated_text"] == "<a>"

        # Its last byte is held back, so the request is certainly open when the signal comes.
        body = json.dumps({"inputs": "Hello", "parameters": {"grammar": saying("finished")}}).encode()
        framing = {"Content-Length": len(body), "Expect": "100-continue"}
        with server.open_request("/generate_stream", b"", framing) as connection:
            read_until(connection, b"100 Continue")
            server.generate(grammar=saying("a"))
            children = psutil.Process(server.process.pid).children()
            server.process.terminate()
            wait_until(lambda: refuses_connections(server.port))
            connection.sendall(body)
            read_until(connection, b'"generated_text":"finished"')
        assert server.process.wait() == 0
    assert children
    assert not any(child.is_running() for child in children)
    messages = [json.loads(line)["message"] for line in log.read_text().splitlines()]
    assert "secret" not in log.read_text()
    assert messages[0].startswith("--max-waiting-tokens has no effect here")


@pytest.mark.slow
def test_two_shards_answer_as_stock_and_report_a_dead_rank(checkpoint, stock, tmp_path):
    with launched(tmp_path / "log", "--model-id", checkpoint, "--hostname", "127.0.0.1", "--num-shard", "2") as server:
        (follower,) = psutil.Process(server.process.pid).children()
        expected = stock_text(stock, "Hello", max_new_tokens=20)
        assert server.generate(max_new_tokens=20, decoder_input_details=True)["generated_text"] == expected
        assert server.generate_stream(max_new_tokens=20, top_n_tokens=2)[-1]["generated_text"] == expected
        assert server.generate(grammar=saying("a b"), stop=[" "])["generated_text"] == "a "
        follower.kill()
        wait_until(lambda: server.get("/health").status_code == 503)
        assert server.post("/generate", json={"inputs": "a"}).status_code == 424


@pytest.mark.parametrize(
    ("flags", "speculation"),
    [([], "auto"), (["--speculation", "off"], "off"), (["--speculate", "0"], "off"), (["--speculate", "2"], "auto")],
)
def test_speculation_can_be_turned_off(flags, speculation):
    assert planned(*flags)[0].paged_config(num_gpus=0).speculation == speculation
