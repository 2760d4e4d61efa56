"""Takes compile commands and gives objects. It needs no op."""
