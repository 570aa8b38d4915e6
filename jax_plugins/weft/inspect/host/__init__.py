"""`pjrt_inspect host`: what weft would find and choose on this host."""
