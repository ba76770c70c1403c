"""Strategies move rows and their gradients, and call the kernel. They know no mask type or backend."""
