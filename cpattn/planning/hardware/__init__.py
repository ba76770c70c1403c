"""What plans know of the hardware: which ranks share a node, and how fast devices, links and the host are."""
