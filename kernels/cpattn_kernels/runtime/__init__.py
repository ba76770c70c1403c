"""What every kernel needs around it: facts of the device, caches, uploads, launches, and a check before first use."""
