"""Batch and mini-batch descent.

Start with `textbook`, which holds `bgd` and `mbgd`. `preconditioned` is the descent that `Regressor` runs.
Both drive the epochs through `loop`.
"""
