"""Running any transformers decoder on packed tokens. docs/models.md explains the two paths."""
