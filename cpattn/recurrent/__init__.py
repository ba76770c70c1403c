"""The recurrent layers of hybrid models. A call goes down through these modules:

decoding.py                 a prompt's last states, and one token more
functional.py               the public functions and their checks
operators.py                the `torch.library` operators
layers.py                   one rank's forward and backward
scan.py, convolution.py     what a rank sends to the later holders of its documents, and what it computes
pieces.py                   where the layout cuts the documents
exchange.py                 differentiable transfers
"""
