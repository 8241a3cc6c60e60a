"""What the scoreboard and the claims share."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FIRST_SEED = 1000  # Reported seeds count from here. Those below are for development.
EVALUATION_SEED = 1_000_000  # Added to a run's seed, so that no training episode is replayed.
