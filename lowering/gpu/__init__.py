"""The GPU back end: each launch as a Pallas Mosaic GPU kernel for Hopper."""
