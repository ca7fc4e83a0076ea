"""The classes of `rnn_cell`."""
