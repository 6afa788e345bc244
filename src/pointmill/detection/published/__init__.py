"""The inputs and the boxes of detectors that follow another tool's conventions exactly."""
