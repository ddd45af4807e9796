"""Reverse-mode derivatives: the sweep, the rules of ops and of control flow, and a loop's memory."""
