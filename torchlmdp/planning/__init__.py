"""Fitted Q-iteration: two loops, and the regressors and bonuses that they are given."""
