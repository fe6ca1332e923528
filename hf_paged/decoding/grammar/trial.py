"""A process that tries each grammar before a server touches it.

llguidance's own limits let a short pattern compute for seconds on end, and a thread cannot be stopped. So each grammar
is first compiled and followed for a while in a fork, which the kernel ends when its CPU time is up.

The protocol is lines of JSON: the tokenizer comes in once, and then each grammar is answered by its fault or by "".
"""

import json
import os
import random
import signal
import sys

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

CPU_SECONDS = 1.0
_NUM_STEPS = 24


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def _fault(tokenizer: LLTokenizer, grammar: str) -> str:
    matcher, rng = new_matcher(tokenizer, grammar), random.Random(0)
    for _ in range(_NUM_STEPS):
        mask = matcher.compute_logit_bias()
        if matcher.is_stopped():
            break
        start = rng.randrange(len(mask))
        rest = (mask[start:] + mask[:start]).lstrip(b"\0")
        matcher.consume_token((start - len(rest)) % len(mask))
    return matcher.get_error()


def _main() -> None:
    # Signals are ignored, because a server that is shutting down still needs this process. It ends when its input
    # closes.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    definition, vocab_size, eos_ids = json.loads(sys.stdin.readline())
    tokenizer = LLTokenizer(definition, vocab_size, eos_ids)
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
                fault = _fault(tokenizer, json.loads(line))
                signal.setitimer(signal.ITIMER_PROF, 0)
                print(json.dumps(fault), flush=True)
                status = 0
            finally:
                os._exit(status)
        if os.waitpid(child, 0)[1]:
            print(json.dumps(f"it is too costly (over {CPU_SECONDS:g} s of CPU time); simplify it"), flush=True)


if __name__ == "__main__":
    _main()
