"""From a traced program to machine code: the passes and the back ends."""
