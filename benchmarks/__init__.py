"""A package, so that no installed one of this name can take its place."""
