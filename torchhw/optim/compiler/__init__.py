"""From a rule to its program: the rule is recorded as a graph, which is checked against calling it."""
