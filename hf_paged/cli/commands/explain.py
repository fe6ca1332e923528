"""Say which path would serve a model, and what keeps it from a faster one.

It loads the model and checks it against its own forward, but generates nothing.
"""

import argparse
import json
from typing import Any

from hf_paged.cli.flags import add_quantize_flag
from hf_paged.cli.loading import DTYPES
from hf_paged.cli.parsing import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hub, or a folder")
    parser.add_argument("--dtype", choices=DTYPES, default="auto", help="default: auto, the checkpoint's own")
    add_quantize_flag(parser)
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    parser.add_argument(
        "--settings",
        type=_json_object,
        default={},
        metavar="JSON",
        help="""arguments for generate(), such as '{"num_beams": 4}'""",
    )


def run(arguments: argparse.Namespace) -> int:
    import torch
    from transformers import AutoConfig

    from hf_paged.cli.placement import choose_device_map
    from hf_paged.diagnostics.explain import Explanation, explain
    from hf_paged.models.errors import Unsupported
    from hf_paged.patching.patch import AutoModelForCausalLM, check_served

    name, trust = arguments.model, {"trust_remote_code": arguments.trust_remote_code}
    place = {}
    try:
        check_served(config := AutoConfig.from_pretrained(name, **trust))
        if torch.cuda.is_available():
            place["device_map"] = choose_device_map(config, arguments.dtype, arguments.quantize, *trust.values())
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=arguments.dtype, quantize=arguments.quantize, **trust, **place
        )
    except Unsupported as refusal:
        print(Explanation("stock", [str(refusal)]))
        return 0
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the model {name!r}: {error}") from error
    try:
        print(explain(model, **arguments.settings))
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"generate() would reject this call: {error}") from error
    return 0


def _json_object(text: str) -> dict[str, Any]:
    try:
        settings = json.loads(text)
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        raise argparse.ArgumentTypeError(f"""must be a JSON object such as '{{"num_beams": 4}}', not {text!r}""")
    return settings
