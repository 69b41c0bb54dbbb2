"""The machine under the mathematics: compiled kernels, threads, devices and ranks."""
