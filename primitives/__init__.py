"""The IR: scalars, tensor types, and every op with its rules."""
