"""Files of boxes, and the layouts of the datasets that have them."""
