"""`/tokenize` and `/chat_tokenize`."""

from hf_paged.chat import Chat
from hf_paged.server.channel import Channel, to_json
from hf_paged.server.errors import invalid
from hf_paged.server.routes.bodies import Payload
from hf_paged.server.routes.chat import check_num_messages
from hf_paged.server.routes.chat_bodies import ChatBody
from hf_paged.server.routes.native_bodies import TokenizeBody
from hf_paged.server.service import Service

_LEAST_LIMIT = 1 << 16
_MOST_LIMIT = 1 << 18  # Listing more would take seconds, whatever the model's context.
_SOURCE = f"twice the server's --max-input-tokens, but from {_LEAST_LIMIT} to {_MOST_LIMIT}"


async def tokenize(service: Service, payload: Payload, channel: Channel) -> None:
    """List the tokens of a text, with their offsets in UTF-8 bytes."""
    body = await payload.parse(TokenizeBody)
    with service.slots(1):
        tokens = await service.workers_for(payload.num_bytes).run(_listed, service, body.inputs, True)
    await channel.reply(tokens)


async def chat_tokenize(service: Service, payload: Payload, channel: Channel) -> None:
    """Show the prompt that a chat request becomes, and its tokens."""
    check_num_messages(payload, _limit(service), _SOURCE)
    body = await payload.parse(ChatBody)

    def reply() -> str:
        text = Chat.of(service.template, payload.data, body.answer_grammar()).prompt
        tokens = _listed(service, text, body.add_special_tokens)
        return f'{{"tokenize_response":{tokens},"templated_text":{to_json(text)}}}'

    with service.slots(1):
        text = await service.workers_for(payload.num_bytes).run(reply)
    await channel.reply(text)


def _limit(service: Service) -> int:
    """Clients tokenize to find out by how much a prompt is too long, so this is more than a prompt may have."""
    return min(max(_LEAST_LIMIT, 2 * service.model.max_input_tokens), _MOST_LIMIT)


def _listed(service: Service, text: str, add_special_tokens: bool) -> str:
    """Encodes each token separately, because one long call would hold the GIL and stall the event loop."""
    if service.vocabulary.is_far_over(text, limit := _limit(service)):
        raise invalid(f"`inputs` must have at most {limit} tokens ({_SOURCE}); send the text in parts")
    return f"[{','.join(to_json(span) for span in service.vocabulary.spans(text, add_special_tokens))}]"
