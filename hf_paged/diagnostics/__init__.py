"""The parts of `hf-paged check`."""
