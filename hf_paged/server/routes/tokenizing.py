"""`/tokenize` and `/chat_tokenize`."""

from hf_paged.server.channel import Channel, to_json
from hf_paged.server.routes.bodies import Payload
from hf_paged.server.routes.chat_template import render
from hf_paged.server.routes.native_bodies import TokenizeBody
from hf_paged.server.routes.openai_bodies import ChatBody
from hf_paged.server.routes.tools import Toolbox
from hf_paged.server.service import Service
from hf_paged.server.vocabulary import Vocabulary


async def tokenize(service: Service, payload: Payload, channel: Channel) -> None:
    """List the tokens of a text, with their offsets in UTF-8 bytes."""
    body = await payload.parse(TokenizeBody)
    await channel.reply(await service.beside_generation(_listed, service.vocabulary, body.inputs, True))


async def chat_tokenize(service: Service, payload: Payload, channel: Channel) -> None:
    """Show the prompt that a chat request becomes, and its tokens."""
    body = await payload.parse(ChatBody)
    text = await service.beside_generation(render, service.vocabulary.tokenizer, body.messages, Toolbox.of(body))
    tokens = await service.beside_generation(_listed, service.vocabulary, text, False)
    await channel.reply(f'{{"tokenize_response":{tokens},"templated_text":{to_json(text)}}}')


def _listed(vocabulary: Vocabulary, text: str, add_special_tokens: bool) -> str:
    """Encodes each token separately, because one long call would hold the GIL and stall the event loop."""
    return f"[{','.join(to_json(span) for span in vocabulary.spans(text, add_special_tokens))}]"
