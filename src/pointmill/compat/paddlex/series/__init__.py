"""Time-series forecasting from a PaddleX folder. All of it needs pandas."""

from pointmill import extras

extras.require("series", "Forecasting", ["pandas"])
