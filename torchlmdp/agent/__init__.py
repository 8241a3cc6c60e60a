"""The learner in a loop that its user owns. It reads and writes logs, so it stands above them."""
