"""From a row to the token ids of its prompt."""

from typing import Any

from hf_paged.cli.rows.prompt_file import Row


def prompt_token_ids(row: Row, tokenizer: Any, raw: bool) -> list[int]:
    messages = row.fields.get("messages")
    if raw or not tokenizer.chat_template:
        if messages:
            cause = "--raw turns it off. Leave out --raw" if raw else "this model has none. Use a chat model"
            raise row.error(f'"messages" need a chat template, and {cause} or give a "prompt"')
        return list(tokenizer(row.fields["prompt"]).input_ids)
    messages = messages or [{"role": "user", "content": row.fields["prompt"]}]
    is_begun = messages[-1]["role"] == "assistant"  # As in the transformers pipeline, the model goes on with it.
    try:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=not is_begun, continue_final_message=is_begun
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise row.error(f"the model's chat template refuses this row: {error}") from error
    return list(tokenizer(text, add_special_tokens=False).input_ids)
