"""The HTTP server behind `trtship serve`."""
