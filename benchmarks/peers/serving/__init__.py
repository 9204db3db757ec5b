"""Load test of `trtship serve`, compared with `Model.stream` and with other HTTP servers."""
