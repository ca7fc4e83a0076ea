"""How the parameters of a model are described, initialized and shared."""
