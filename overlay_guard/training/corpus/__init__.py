"""The tasks, injections and targets from which training examples are sampled."""
