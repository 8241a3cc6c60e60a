"""The feasibility program of an emulator, by ADMM. `solve.py` is the way in."""
