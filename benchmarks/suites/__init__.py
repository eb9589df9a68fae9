"""One module for each suite. Each has `run(options)`, which yields result rows as they are measured."""
