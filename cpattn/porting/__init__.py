"""Sharding a model that was written without cpattn. Each layer imports only those below it.

check                  `check_sharding`: a model's sharded run against its unsharded one
entry                  `context_parallel` and `leave_unsharded`
recompute              Backward recomputes under the scope of the forward pass
pytorch | flash_attn   Other packages' attention functions, in cpattn's terms
scope                  The sharding and the mask that are in force, and attention under them
masks | stand_ins      A call's own mask, narrowed; and replacing a function however it was imported
"""
