"""The measurements behind docs/performance.md. They run from a checkout, and are not part of the wheel."""
