"""The terms of a polynomial: their order, their values, and a well-scaled form of them."""
