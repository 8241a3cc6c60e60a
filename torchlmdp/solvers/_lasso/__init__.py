"""The Lasso, by working sets. `solve.py` is the way in."""
