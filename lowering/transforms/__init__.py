"""Derivatives and batches. Each maps a program to another program, which then gets the same compiler."""
