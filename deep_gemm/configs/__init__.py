"""A frozen config for each kernel template, and the pure functions that pick one. No torch and no GPU."""
