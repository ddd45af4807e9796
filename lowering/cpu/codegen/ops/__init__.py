"""Array operations on tiles, as vector code."""
