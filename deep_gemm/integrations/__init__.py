"""The ways into other libraries. None of them is a dependency, so nothing here imports one until it is used."""
