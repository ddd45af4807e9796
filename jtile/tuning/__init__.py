"""Choosing hints by timing."""
