"""Which backend serves a call. `dispatcher.py` decides, and the other modules are what it goes by."""
