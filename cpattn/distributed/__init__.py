"""Groups of ranks, their transfers, their agreement on a call, and each rank's part of a sequence."""
