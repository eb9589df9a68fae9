"""Checks the shapes that callers pass, and reduces them to the canonical shape and plans of `_ops/plan.py`."""
