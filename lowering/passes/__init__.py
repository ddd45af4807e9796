"""The passes. Each maps a program to an equivalent one; `pipeline` puts them in order."""
