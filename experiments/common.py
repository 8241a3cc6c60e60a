"""What the scoreboard and the claims share."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEVELOPMENT_SEEDS = range(1000)
FIRST_SEED = 10_000  # Of those that are reported. Move it on after tuning the defaults on them.
EVALUATION_SEED = 1_000_000  # Added to a run's seed, so that no training episode is replayed.
