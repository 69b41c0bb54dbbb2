"""Recall: a few shared weights on the words that a document has already used."""
