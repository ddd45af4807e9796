"""Refuses an index that arithmetic can make negative.

JAX counts a negative index from the end. In jtile it takes nothing, since tables mark unused slots
with -1. The two agree as long as only tables are negative, and this package checks that they do.
"""
