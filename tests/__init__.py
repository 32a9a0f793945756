"""The test suite. It is a package so that test files can share helpers by import."""
