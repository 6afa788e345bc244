"""The parts of ROS bags: their files, messages, clocks and transforms."""
