"""Many runs of one experiment: a grid or a search, with shared stages computed once."""
