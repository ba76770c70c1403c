"""Who computes and sends what. Plans are pure functions of masks and layouts, derived on the host."""
