import pytest

from hf_paged.server.routes.openai_bodies import ChatBody
from hf_paged.server.routes.tools import CallReader, Toolbox


@pytest.mark.parametrize("ending", ['{"a": 1}', '{"a": 1}}'])
def test_a_call_cut_off_by_its_length_has_no_stray_brace(ending):
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = ChatBody.model_validate({"messages": [{"role": "user", "content": "Hi"}], "tools": tools})
    reader = CallReader(Toolbox.of(body))
    assert reader.push('{"name": "f", "arguments": ' + ending, is_whole=False, is_last=True) == '{"a": 1}'
