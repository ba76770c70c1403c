"""Linear recurrences over the pieces of documents that one rank holds."""
