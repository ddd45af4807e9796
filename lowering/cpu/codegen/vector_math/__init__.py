"""Mathematical functions as vector code for float32 and float64. docs/numerics.md states their errors."""
