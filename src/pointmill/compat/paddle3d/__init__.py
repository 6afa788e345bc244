"""Translating and editing Paddle3D's config files."""
