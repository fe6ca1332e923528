"""Chats as OpenAI's API has them: from a request's messages and tools to a prompt, and from tokens to a reply."""

from hf_paged.chat.chat import FIELDS, Chat, Reply
from hf_paged.chat.constraints import format_constraint
from hf_paged.chat.errors import ChatError
from hf_paged.chat.template import ChatTemplate

__all__ = ["FIELDS", "Chat", "ChatError", "ChatTemplate", "Reply", "format_constraint"]
