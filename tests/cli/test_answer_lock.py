import pytest

from hf_paged.cli.parsing import UserError
from hf_paged.cli.rows.answer_file import AnswerFile


def test_a_second_job_cannot_write_to_the_same_output(tmp_path):
    first, second = (AnswerFile(tmp_path / "out.jsonl", [], overwrite=True, resume=False) for _ in range(2))
    with first.writing() as write:
        write({"id": 1})
        with pytest.raises(UserError, match="another job"), second.writing():
            pass
    assert (tmp_path / "out.jsonl").read_text() == '{"id": 1}\n'
