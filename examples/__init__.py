"""Programs and modules to copy. Run one from the repository root: `python -m examples.quickstart`."""
