"""From what a request says of an image to its pixels: fetching, the operator's limits, and decoding."""
