"""A class for every point. Training and prediction both reach the network through here."""
