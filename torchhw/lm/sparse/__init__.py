"""The same model at word scale: a weight only for what the training text holds."""
