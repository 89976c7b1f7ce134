"""Quality estimation: scores of a translation that need no reference."""
