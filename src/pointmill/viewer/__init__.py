"""`pointmill view`: a cloud and its boxes in the browser, served by viser."""
