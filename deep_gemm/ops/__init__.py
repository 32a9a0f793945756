"""A module for each family of operations: check the arguments, plan once, launch."""
