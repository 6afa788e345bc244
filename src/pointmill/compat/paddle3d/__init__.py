"""Paddle3D's configs."""
