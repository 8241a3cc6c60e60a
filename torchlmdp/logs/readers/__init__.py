"""Readers that turn what users hold, arrays or a DataFrame, into logged transitions."""
