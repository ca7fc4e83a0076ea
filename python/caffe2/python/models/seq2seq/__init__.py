"""Translation with an LSTM encoder and decoder: `train` fits a model, and `translate` searches its outputs."""
