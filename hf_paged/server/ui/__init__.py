"""The page at `/ui`. See docs/ui.md."""
