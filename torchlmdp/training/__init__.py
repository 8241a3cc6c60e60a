"""Training learned encoders on stored transitions."""
