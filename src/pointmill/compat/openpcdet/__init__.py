"""OpenPCDet's configs."""
