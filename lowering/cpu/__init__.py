"""A compiling CPU back end for Pallas: kernels become vector code that XLA calls."""
