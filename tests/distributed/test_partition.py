import pytest

from hf_paged.distributed.partition import Partition, Widths


@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(9, 3), (4, 1), (12, 12), (32, 8), (14, 2), (15, 5)])
def test_every_query_head_lies_on_one_rank_beside_its_kv_head(num_heads, num_kv_heads):
    widths = Widths(num_heads, num_kv_heads, head_dim=1, mlp=200, vocabulary=97)
    for num_ranks in range(1, widths.max_ranks + 1):
        parts = [Partition(widths, rank, num_ranks) for rank in range(num_ranks)]
        for name, width in (("query", num_heads), ("mlp", 200), ("vocabulary", 97)):
            assert all(getattr(part, name) for part in parts)
            assert [index for part in parts for index in getattr(part, name)] == list(range(width))
        for part in parts:
            group, rest = divmod(part.num_heads, part.num_kv_heads)
            assert rest == 0
            read = [part.key_value[place // group] for place in range(part.num_heads)]
            assert read == [head // (num_heads // num_kv_heads) for head in part.query]
        assert sum(part.num_kv_heads for part in parts) == max(num_kv_heads, num_ranks)
