"""`nn.Module`s with other libraries' interfaces, each a translation onto `attention`."""
