"""The rows of `hf-paged generate`, from the prompt file to the answer file."""
