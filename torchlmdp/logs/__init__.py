"""Logged data: reading it, fitting policies to it and estimating their values."""
