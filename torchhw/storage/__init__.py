"""Files: reading users' text, writing whole or not at all, and the container for saved models."""
