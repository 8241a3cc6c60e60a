"""The features that a learner regresses on: one file for each way that they change with data."""
