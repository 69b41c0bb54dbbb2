"""What makes a rule fast: it is recorded once, and each back end runs the recording."""
