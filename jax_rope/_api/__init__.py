"""The public functions. Each checks its arguments, has them made canonical, and evaluates an operation."""
