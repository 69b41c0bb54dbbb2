"""The textbook models as an `nn.Linear`, their training, and their closed-form optimum."""
