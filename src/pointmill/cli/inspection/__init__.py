"""What `pointmill inspect` says about a path."""
