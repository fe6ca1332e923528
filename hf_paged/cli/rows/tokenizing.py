"""From a row to the token ids of its prompt."""

from typing import Any

from hf_paged.cli.parsing import UserError
from hf_paged.cli.rows.prompt_file import Row


def prompt_token_ids(row: Row, tokenizer: Any, raw: bool) -> list[int]:
    messages = row.fields.get("messages")
    if raw or not tokenizer.chat_template:
        if messages:
            cause = "--raw turns it off. Leave out --raw" if raw else "this model has none. Use a chat model"
            raise row.error(f'"messages" need a chat template, and {cause} or give a "prompt"')
        return list(tokenizer(row.fields["prompt"]).input_ids)
    return list(tokenizer(_render(row, tokenizer, row.tools), add_special_tokens=False).input_ids)


def shows_tools(row: Row, tokenizer: Any, raw: bool) -> bool:
    """Whether the row's tools reach its prompt. Many chat templates take tools and never write them."""
    if raw or not tokenizer.chat_template:
        return False
    try:
        return _render(row, tokenizer, row.tools) != _render(row, tokenizer, None)
    except UserError:  # The template insists on its tools.
        return True


def _render(row: Row, tokenizer: Any, tools: list[dict[str, Any]] | None) -> str:
    messages = row.fields.get("messages") or [{"role": "user", "content": row.fields["prompt"]}]
    # As in the transformers pipeline, the model continues a last message of its own. A tool call is already complete.
    is_begun = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
    try:
        return str(
            tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=not is_begun,
                continue_final_message=is_begun,
            )
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise row.error(f"the model's chat template refuses this row: {error}") from error
