"""From a task to the engine's request, and from the finished request to the answer."""

from typing import Any, Protocol

from hf_paged.engine.outputs import read_result
from hf_paged.engine.request import DetailedRequest, Details
from hf_paged.engine.request_state import RequestState
from hf_paged.rows.answer import Answer, answer_of
from hf_paged.rows.row import JobError
from hf_paged.rows.task import Instructions, Task, with_system


class Question(Protocol):
    task: Task
    prompt: list[int]
    request: DetailedRequest

    def read(self, state: RequestState) -> "Answer | Question":
        """The answer, or what must be asked next to get it."""


class PlainQuestion:
    def __init__(self, task: Task, tokenizer: Any, instructions: Instructions, details: Details) -> None:
        self.task = task
        self._tokenizer, self._instructions = tokenizer, instructions
        if self._is_chat():
            self.prompt = list(tokenizer(self._render(task.tools), add_special_tokens=False).input_ids)
        else:
            refuse_chat(task, tokenizer, instructions)
            self.prompt = list(tokenizer(task.prompt).input_ids)
        constraint = {"grammar": task.grammar} if task.grammar else {}
        self.request = DetailedRequest(self.prompt, details, tokenizer=tokenizer, **constraint, **task.settings)

    def read(self, state: RequestState) -> Answer:
        return answer_of(read_result(state, self.request), len(self.prompt))

    def shows_tools(self) -> bool:
        """Whether the row's tools reach its prompt. Many chat templates take tools and never write them."""
        try:
            return self._is_chat() and self._render(self.task.tools) != self._render(None)
        except JobError:  # The template insists on its tools.
            return True

    def _is_chat(self) -> bool:
        return bool(self._tokenizer.chat_template) and not self._instructions.raw

    def _render(self, tools: list[dict[str, Any]] | None) -> str:
        task = self.task
        messages = task.messages or with_system([{"role": "user", "content": task.prompt}], self._instructions.system)
        # As in the transformers pipeline, the model continues a last message of its own, unless that is a tool call.
        is_begun = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages,
                    tools=tools,
                    tokenize=False,
                    add_generation_prompt=not is_begun,
                    continue_final_message=is_begun,
                )
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise task.error(f"the model's chat template refuses this row: {error}") from error


def refuse_chat(task: Task, tokenizer: Any, instructions: Instructions) -> None:
    """Raises if the task has messages that no chat template will write."""
    if task.messages and (instructions.raw or not tokenizer.chat_template):
        raw = instructions.spell("raw")
        cause = f"{raw} turns it off. Leave out {raw}" if instructions.raw else "this model has none. Use a chat model"
        raise task.error(f'"messages" need a chat template, and {cause} or give a "prompt"')
