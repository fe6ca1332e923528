import pytest

from hf_paged.distributed.partition import aligned_parts, head_parts


@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(9, 3), (4, 1), (12, 12), (32, 8), (14, 2), (15, 5)])
def test_every_query_head_lies_on_one_rank_beside_its_kv_head(num_heads, num_kv_heads):
    for num_ranks in range(1, num_heads + 1):
        parts = head_parts(num_heads, num_kv_heads, num_ranks)
        assert len(parts) == num_ranks
        assert [head for heads, _ in parts for head in heads] == list(range(num_heads))
        for heads, kv_heads in parts:
            group, rest = divmod(len(heads), len(kv_heads))
            assert group and rest == 0
            read = [kv_heads[place // group] for place in range(len(heads))]
            assert read == [head // (num_heads // num_kv_heads) for head in heads]
        assert sum(len(kv_heads) for _, kv_heads in parts) == max(num_kv_heads, num_ranks)


@pytest.mark.parametrize("width", [97, 200])
def test_every_feature_lies_on_one_rank(width):
    for num_ranks in range(1, 33):
        parts = aligned_parts(width, num_ranks)
        assert len(parts) == num_ranks and all(parts)
        assert [index for part in parts for index in part] == list(range(width))
