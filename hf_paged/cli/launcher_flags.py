"""The flags of TGI's launcher, each of which can also come from the variable of its name."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from ipaddress import ip_address
from typing import Any, NamedTuple

from hf_paged.cli.adapter_flag import read_adapters
from hf_paged.cli.loading import DTYPES, KV_CACHE_DTYPES, SCHEMES
from hf_paged.cli.parsing import UserError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 3000


def _switch(text: str) -> bool:
    if (word := text.lower()) not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("it must be true or false")
    return word in ("true", "1", "yes", "on")


def _boolean(text: str) -> bool:
    """Parses like `_switch`. It is a separate function to mark the flags that take a value."""
    return _switch(text)


def _integer(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ValueError(f"it must be an integer from {least} to {most}")
        return int(text)

    return read


def _fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise ValueError("it must be above 0 and at most 1")
    return float(text)


def _one_of(names: Sequence[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in names:
            raise ValueError(f"it must be one of {', '.join(names)}")
        return text

    return read


def _scheme(text: str) -> str:
    """TGI's `eetq` is the same scheme as our `int8`. Its others have no counterpart here."""
    if text not in (*SCHEMES, "eetq"):
        raise ValueError(f"it must be one of {', '.join(SCHEMES)}; a checkpoint that is quantized needs no flag")
    return "int8" if text == "eetq" else text


def _batch_sizes(text: str) -> list[int]:
    return [_integer(0)(part.strip()) for part in text.split(",")]


def _speculation(text: str) -> str:
    if text not in ("auto", "off"):
        raise ValueError("it must be auto or off")
    return text


def _address(text: str) -> str:
    try:
        return LOOPBACK if text == "localhost" else str(ip_address(text))
    except ValueError:
        raise ValueError("it must be an IP address, such as 0.0.0.0 for every interface") from None


def _origins(text: str) -> list[str]:
    return text.split(",")


class Flag(NamedTuple):
    name: str
    read: Callable[[str], Any]
    meaning: str  # The help text or, for a flag that is not honoured, the reason.
    short: str | None = None

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")


_positive, _count = _integer(1), _integer(0)
_HONOURED = (
    Flag("model-id", str, "a name on the Hub, or a folder (required)"),
    Flag("revision", str, "the branch, tag or commit to load"),
    Flag("dtype", _one_of(DTYPES), f"one of {', '.join(DTYPES)} (auto)"),
    Flag("quantize", _scheme, f"round the weights while they load: {' or '.join(SCHEMES)}"),
    Flag("kv-cache-dtype", _one_of(KV_CACHE_DTYPES), "int8: round the cached keys and values to 8 bits"),
    Flag("lora-adapters", read_adapters, "adapters that requests can choose: ID or NAME=PATH, each with any @REVISION"),
    Flag("trust-remote-code", _switch, "let the model's repository run its own code"),
    Flag("huggingface-hub-cache", str, "the folder that models are downloaded to"),
    Flag("weights-cache-override", str, "the same as --huggingface-hub-cache"),
    Flag("tokenizer-config-path", str, "a tokenizer_config.json to take the chat template from"),
    Flag("num-shard", _positive, "processes to split the model over (1)"),
    Flag("sharded", _boolean, "true: without --num-shard, one shard for each GPU"),
    Flag("speculation", _speculation, "auto: guess tokens ahead while few sequences run; or off (auto)"),
    Flag("speculate", _count, "always guess this many tokens from earlier in the text; 0 means --speculation off"),
    Flag("hostname", _address, f"the IP address to listen on ({LOOPBACK})"),
    Flag("port", _integer(0, 65535), f"the port to listen on; 0 takes a free one ({DEFAULT_PORT})", "-p"),
    Flag("api-key", str, "the bearer key that every POST must carry"),
    Flag("cors-allow-origin", _origins, "an origin that browsers may call from; repeatable (any)"),
    Flag("payload-limit", _positive, "bytes of a request's body (2000000)"),
    Flag("max-total-tokens", _positive, "tokens of a prompt and its answer (the model's context)"),
    Flag("max-input-tokens", _positive, "tokens of a prompt (one less)"),
    Flag("max-input-length", _positive, "the old name of --max-input-tokens"),
    Flag("max-concurrent-requests", _positive, "sequences that may run or wait; more get 429 (128)"),
    Flag("max-best-of", _positive, "the highest best_of (2)"),
    Flag("max-n", _positive, "the highest n on the OpenAI routes (8)"),
    Flag("max-num-beams", _positive, "the highest num_beams (8)"),
    Flag("max-stop-sequences", _count, "stop strings of a request (4)"),
    Flag("max-top-n-tokens", _count, "the highest top_n_tokens (5)"),
    Flag("max-client-batch-size", _positive, "prompts of a request to /v1/completions (4)"),
    Flag("validation-workers", _positive, "threads that tokenize (2)"),
    Flag("disable-grammar-support", _switch, "refuse grammars, response formats, and tools that need a grammar"),
    Flag("watermark-gamma", float, "the share of tokens that the watermark favours (0.5)"),
    Flag("watermark-delta", float, "what it adds to their scores (2.0)"),
    Flag("max-batch-prefill-tokens", _positive, "tokens of one step; longer prompts are split"),
    Flag("max-batch-total-tokens", _positive, "tokens that the cache holds (from free memory)"),
    Flag("max-batch-size", _positive, "sequences of one step (256)"),
    Flag("cache-memory", str, "the size of the cache, such as 2GiB (from free memory)"),
    Flag("cuda-memory-fraction", _fraction, "scales the free GPU memory that the cache may take (1.0)"),
    Flag("cuda-graphs", _batch_sizes, "0 turns CUDA graphs off"),
    Flag("prefix-caching", _boolean, "reuse the blocks of earlier prompts (true)"),
    Flag("compute-type", str, "the value of the x-compute-type header"),
    Flag("log-level", str, "debug, info, warn or error (info)"),
    Flag("json-output", _switch, "log lines of JSON"),
    Flag("graceful-termination-timeout", _count, "seconds that open requests get after SIGTERM (90)", "-g"),
)
_ONE_BATCH = "requests join the running batch at the next step"
_OWN_RENDEZVOUS = "the shards find each other by themselves"
_WITHOUT_MEANING = (
    Flag("max-waiting-tokens", str, _ONE_BATCH),
    Flag("waiting-served-ratio", str, _ONE_BATCH),
    Flag("enable-prefill-logprobs", _switch, "decoder_input_details always works"),
    Flag("prometheus-port", str, "/metrics is on the main port"),
    Flag("usage-stats", str, "no usage statistics are ever sent"),
    Flag("disable-custom-kernels", _switch, "it concerns kernels of TGI's"),
    Flag("attention", str, "it chooses among kernels of TGI's"),
    Flag("shard-uds-path", str, _OWN_RENDEZVOUS),
    Flag("master-addr", str, _OWN_RENDEZVOUS),
    Flag("master-port", str, _OWN_RENDEZVOUS),
    Flag("otlp-service-name", str, "no traces are exported"),
    Flag("env", _switch, "`hf-paged check` describes the environment", "-e"),
)
_ROPE = "set rope_parameters in the model's config.json"
_NO_TUNNEL = "run a tunnel as a process of its own"
_REFUSED = (
    Flag("rope-scaling", str, _ROPE),
    Flag("rope-factor", str, _ROPE),
    Flag("otlp-endpoint", str, "no traces are exported; scrape /metrics"),
    Flag("ngrok", _switch, _NO_TUNNEL),
    Flag("ngrok-authtoken", str, _NO_TUNNEL),
    Flag("ngrok-edge", str, _NO_TUNNEL),
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    for flag in (*_HONOURED, *_WITHOUT_MEANING, *_REFUSED):
        names = filter(None, (f"--{flag.name}", flag.short))
        meaning = flag.meaning if flag in _HONOURED else argparse.SUPPRESS
        if flag.read is _switch:
            parser.add_argument(*names, action="append_const", const="true", help=meaning)
        else:
            parser.add_argument(*names, action="append", metavar="VALUE", help=meaning)


def read_flags(arguments: argparse.Namespace, environment: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The values that were given, by their keys, and notices about those that will have no effect."""
    values, notices = {}, []
    for flag in (*_HONOURED, *_WITHOUT_MEANING, *_REFUSED):
        if (given := _given(flag, arguments, environment)) is None:
            continue
        source, text = given
        try:
            value = flag.read(text)
        except ValueError as error:
            if source == "HOSTNAME":  # Containers set it to their own name.
                continue
            raise UserError(f"{source} cannot be {text!r}: {error}") from None
        if flag in _REFUSED and value:
            raise UserError(f"{source} is not supported: {flag.meaning}")
        if flag in _WITHOUT_MEANING and value:
            notices.append(f"{source} has no effect here: {flag.meaning}")
        if flag.read is _batch_sizes and any(value):
            notices.append(f"{source} has no effect here, unless it is 0: the engine chooses the sizes to record")
        values[flag.key] = value
    return values, notices


def _given(flag: Flag, arguments: argparse.Namespace, environment: Mapping[str, str]) -> tuple[str, str] | None:
    if texts := getattr(arguments, flag.key):
        return f"--{flag.name}", ",".join(texts) if flag.read in (_origins, read_adapters) else texts[-1]
    variable = flag.key.upper()
    text = environment.get(variable)
    # Shells use ENV for their own ends, so it is never read. Empty variables count as unset, except API_KEY: an empty
    # key must not leave the server open.
    if text is None or variable == "ENV" or (not text and variable != "API_KEY"):
        return None
    return variable, text
