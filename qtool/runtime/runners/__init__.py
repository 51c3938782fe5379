"""A runner for each kind of file that qtool can run."""
