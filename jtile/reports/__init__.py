"""What the compiler did with a kernel, and how fast the result runs."""
