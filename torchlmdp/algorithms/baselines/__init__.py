"""Four earlier methods, for comparison."""
