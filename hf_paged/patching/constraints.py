"""`json_schema`, `regex` and `choices` as arguments of `generate()`: one for all prompts, or a list of one for each."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from hf_paged.decoding.grammar.compiler import compiler_for
from hf_paged.decoding.grammar.errors import GrammarError
from hf_paged.decoding.grammar.matching import Grammar
from hf_paged.decoding.grammar.notation import CONSTRAINTS, from_constraint
from hf_paged.notices import warn


@dataclass
class Constraints:
    given: dict[str, Any]  # By the argument's name.
    tokenizer: Any
    has_reached_loop: bool = False

    @classmethod
    def take_from(cls, arguments: dict[str, Any]) -> "Constraints | None":
        """Removes them, since transformers does not know them."""
        given = {name: value for name in CONSTRAINTS if (value := arguments.pop(name, None)) is not None}
        return cls(given, arguments.get("tokenizer")) if given else None

    def check_count(self, num_prompts: int) -> None:
        for name, value in self.given.items():
            if is_per_prompt(name, value) and len(value) != num_prompts:
                raise ValueError(
                    f"`{name}` has {len(value)} entries for {num_prompts} prompt(s); give one for all prompts, or a "
                    "list with one or None for each"
                )

    def of_prompts(self, start: int, end: int) -> dict[str, Any]:
        """The arguments for a call with only those prompts."""
        if any(is_per_prompt(name, value) and len(value) < end for name, value in self.given.items()):
            self.check_count(end)  # A generator's prompts cannot be counted beforehand.
        return {name: value[start:end] if is_per_prompt(name, value) else value for name, value in self.given.items()}

    def compile(self, num_prompts: int, vocab_size: int, config: Any) -> list[Grammar | None]:
        """A grammar for each prompt, by the generation config as stock has prepared it."""
        self.check_count(num_prompts)
        listed = [name for name, value in self.given.items() if is_per_prompt(name, value)]
        if not listed:
            return [compile_constraint(self.given, self.tokenizer, vocab_size, config)] * num_prompts
        grammars = []
        for index in range(num_prompts):
            own = self.given | {name: self.given[name][index] for name in listed}
            try:
                grammars.append(compile_constraint(own, self.tokenizer, vocab_size, config))
            except GrammarError as error:
                raise GrammarError(f"prompt {index}: {error}") from None
        return grammars

    def refusal(self, cause: str) -> ValueError:
        return ValueError(f"`{next(iter(self.given))}` cannot be honoured: {cause}")


# Those of the innermost `generate()` that this thread is in, on their way to its decoding loop.
current_constraints: ContextVar[Constraints | None] = ContextVar("constraints", default=None)


@contextmanager
def taking_constraints(arguments: dict[str, Any]) -> Iterator[None]:
    token = current_constraints.set(Constraints.take_from(arguments))
    try:
        yield
    finally:
        current_constraints.reset(token)


def is_per_prompt(name: str, value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return name != "choices" or any(isinstance(entry, list | tuple | None) for entry in value)


def compile_constraint(given: Mapping[str, Any], tokenizer: Any, vocab_size: int, config: Any) -> Grammar | None:
    """The grammar of one prompt's arguments. Our own front ends may give a `grammar`: compiled, or in Lark."""
    own, text = given.get("grammar"), from_constraint(*map(given.get, CONSTRAINTS))
    if own is not None and (text or not isinstance(own, Grammar | str)):
        raise GrammarError("give a prompt one constraint: `json_schema`, `regex` or `choices`")
    if isinstance(grammar := text or own, Grammar | None):
        return grammar
    name = next(name for name, value in given.items() if value is not None)
    if not hasattr(tokenizer, "is_fast"):
        raise GrammarError(f"`{name}` needs the model's tokenizer: pass tokenizer=tokenizer")
    eos_ids = [] if config._eos_token_tensor is None else config._eos_token_tensor.flatten().tolist()
    return compiler_for(tokenizer, vocab_size, eos_ids).compile(grammar, name)


def warn_if_in_config(config: Any) -> None:
    """A `GenerationConfig` takes any field, and a program may have its own use for one of these names."""
    for name in CONSTRAINTS:
        if getattr(config, name, None) is not None:
            warn(f"`{name}` has no effect in a GenerationConfig; pass it to generate() itself, with the tokenizer")


def warn_if_cut_short(are_whole: Iterable[bool]) -> None:
    """`generate()` has no `finish_reason` to say it with."""
    if not all(are_whole):
        warn("a constrained answer was cut short, so it may not fit its constraint; raise max_new_tokens")
