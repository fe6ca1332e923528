import pytest

from benchmarks.workloads import WORKLOADS

plot = pytest.importorskip("benchmarks.plot", reason="needs matplotlib", exc_type=ImportError)


def test_the_manuals_table_can_be_drawn():
    caption, table = plot.read_table(plot.PAGE.read_text(encoding="utf-8"))
    assert "tokens a second" in caption
    assert list(table) == list(WORKLOADS)
    for axes, cells in zip(plot.draw(caption, table).axes, table.values(), strict=True):
        assert len(axes.patches) == len(cells) == 4
        assert f"{axes.patches[0].get_width():,.0f}" == cells["hf_paged"]
