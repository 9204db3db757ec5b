"""Image decoding and preprocessing: from encoded bytes or arrays to a network's input."""
