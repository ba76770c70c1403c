"""What a batch says of its documents, padding and masks, and the state of the running call."""
