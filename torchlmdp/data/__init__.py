"""Transitions: sampled against a budget, stored, and read back as features."""
