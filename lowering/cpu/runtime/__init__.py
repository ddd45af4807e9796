"""What runs in the process: XLA's custom call, the loading of machine code, and the sharing of tasks."""
