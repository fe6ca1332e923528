"""The table of the routes that take text."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from hf_paged.server.channel import Channel
from hf_paged.server.errors import invalid
from hf_paged.server.routes import native
from hf_paged.server.routes.bodies import Body, Payload
from hf_paged.server.routes.chat import chat
from hf_paged.server.routes.chat_bodies import ChatBody
from hf_paged.server.routes.completions import completions
from hf_paged.server.routes.native_bodies import GenerateBody, RootBody, TokenizeBody
from hf_paged.server.routes.openai_bodies import CompletionBody
from hf_paged.server.routes.tokenizing import chat_tokenize, tokenize
from hf_paged.server.service import Service


class Post(NamedTuple):
    answer: Callable[[Service, Payload, Channel], Awaitable[None]]
    bodies: tuple[type[Body], ...]


async def invocations(service: Service, payload: Payload, channel: Channel) -> None:
    """SageMaker's route: takes the body of `/`, of `/v1/chat/completions` or of `/v1/completions`."""
    for key, answer in (("inputs", native.root), ("messages", chat), ("prompt", completions)):
        if isinstance(payload.data, dict) and payload.data.get(key) is not None:
            return await answer(service, payload, channel)
    raise invalid("the body must be an object with `inputs`, `messages` or `prompt`")


POSTS = {
    "/": Post(native.root, (RootBody,)),
    "/generate": Post(native.generate, (GenerateBody,)),
    "/generate_stream": Post(native.generate_stream, (GenerateBody,)),
    "/v1/chat/completions": Post(chat, (ChatBody,)),
    "/v1/completions": Post(completions, (CompletionBody,)),
    "/invocations": Post(invocations, (RootBody, ChatBody, CompletionBody)),
    "/tokenize": Post(tokenize, (TokenizeBody,)),
    "/chat_tokenize": Post(chat_tokenize, (ChatBody,)),
}
