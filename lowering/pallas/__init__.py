"""From launches to Pallas kernels, which the interpreter or the native CPU back end then runs."""
