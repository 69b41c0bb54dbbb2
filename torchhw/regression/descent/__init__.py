"""Batch and mini-batch descent: as in the textbook, and preconditioned for `Regressor`."""
