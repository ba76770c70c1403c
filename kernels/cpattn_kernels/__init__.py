"""The local attention core of cpattn: bands, the merge, the backends and their dispatcher.

Nothing here knows of ranks, and nothing here is public: programs use `cpattn`.
"""
