"""The figures of the PagedAttention paper, from many runs of `hf_paged.bench.serving`."""
