import pytest

from hf_paged.rows.row import JobError
from hf_paged.rows.writing.answer_file import AnswerFile
from hf_paged.rows.writing.encodings import JsonLines


def test_a_second_job_cannot_write_to_the_same_output(tmp_path):
    first, second = (AnswerFile(tmp_path / "out.jsonl", JsonLines(), overwrite=True, resumed=None) for _ in range(2))
    with first.writing([], lambda: None) as write:
        write({"id": 1})
        with pytest.raises(JobError, match="another job"), second.writing([], lambda: None):
            pass
    assert (tmp_path / "out.jsonl").read_text() == '{"id": 1}\n'
