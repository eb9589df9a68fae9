"""Reads a model's config: each layer's rope, and the rest of its attention step.

`model.py` is the way in, and `positions.py` for the places of a model's tokens. `families/` holds the facts about each
model type, in the terms of `family.py` and `layouts.py`.
"""
