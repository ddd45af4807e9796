"""The benchmark's rows. Every module here has a list `ROWS`, and may have a list `MEANS`."""
