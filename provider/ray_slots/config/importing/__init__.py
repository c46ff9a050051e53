"""Other programs' files, as cluster files."""
