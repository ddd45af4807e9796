"""What the compiler knows of a CPU: its instructions, its limits, and what work costs on it."""
