"""Reading tables and line files into a `Corpus`, and the views that are derived from it."""
