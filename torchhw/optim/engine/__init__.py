"""Running a program on a model's tensors: the plans, their buckets, and the back ends."""
