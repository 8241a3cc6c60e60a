"""Transitions: sampled against a budget or logged, stored, and read back as features."""
