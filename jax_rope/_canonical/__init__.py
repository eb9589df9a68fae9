"""Reduces the many shapes that callers have to the one form that operations take."""
