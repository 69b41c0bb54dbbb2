"""Delimited and aligned text: from bytes to blocks of whole rows, and from those to cells."""
