"""Sets of positions on the host, selections of rows in tensors, and the operations that move those rows."""
