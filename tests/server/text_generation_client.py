"""Run by test_outside_clients.py in another environment, since `text-generation` pins an old `huggingface_hub`."""

import asyncio
import sys

from text_generation import AsyncClient, Client
from text_generation.errors import ValidationError
from text_generation.types import Grammar, GrammarType, Message

url, expected = sys.argv[1], bytes.fromhex(sys.argv[2]).decode()
client = Client(url, timeout=120)

reply = client.generate("Hello", decoder_input_details=True, top_n_tokens=2)
assert reply.generated_text == expected
assert [token.text for token in reply.details.prefill] == ["<s>", "Hello"]
assert [len(top) for top in reply.details.top_tokens] == [2] * 20
assert "".join(event.token.text for event in client.generate_stream("Hello") if not event.token.special) == expected
assert len(client.generate("Hello", best_of=2, do_sample=True, watermark=True).details.best_of_sequences) == 1

reply = client.generate("Hello", grammar=Grammar(type=GrammarType.Regex, value="abc"), stop_sequences=["b"])
assert (reply.generated_text, reply.details.finish_reason.value) == ("ab", "stop_sequence")
assert client.chat([Message(role="user", content="Hello")], max_tokens=3, temperature=0).usage["completion_tokens"] == 3
assert asyncio.run(AsyncClient(url, timeout=120).generate("Hello")).generated_text == expected

for call in (client.generate, client.generate_stream):
    try:
        list(call("Hello", max_new_tokens=10**6))
    except ValidationError as error:
        assert "max_new_tokens" in str(error)
    else:
        raise AssertionError("too many tokens were accepted")
