"""All that can be learned about the CUDA path on one card in eight minutes, with no download."""
