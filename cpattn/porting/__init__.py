"""Sharding a model that was written without cpattn. Each module imports only those below it.

check         `check_sharding`: a model's sharded run against its unsharded one
recording     One such run
entry         `context_parallel` and `leave_unsharded`
recompute     Backward recomputes under the scope of the forward pass
pytorch       PyTorch's attention functions, in cpattn's terms
flash_attn    Those of flash-attn
arguments     A call's arguments by name, each honoured or refused
scope         The sharding and the mask that are in force, and attention under them
masks         A call's own mask, narrowed by the scope's
stand_ins     Replacing a Python function, however it was imported
"""
