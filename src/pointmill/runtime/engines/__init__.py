"""One module for each engine. An engine's library is imported only when a model is opened on it."""
