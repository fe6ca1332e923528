"""From the rows of a table to their answers, for `hf-paged generate` and `BatchGenerator`."""
