"""Using a trained model. For a sparse one, nothing here needs torch, or numba once it is compiled."""
