"""Least squares by QR."""
