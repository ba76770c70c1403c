"""One call of attention: its checks, its `torch.library` operators, and its execution."""
