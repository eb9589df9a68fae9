"""Argument checks and exact trigonometry, which every other layer uses."""
