"""The functions behind `brew`. Each adds a layer to a `ModelHelper`, with its parameters."""
