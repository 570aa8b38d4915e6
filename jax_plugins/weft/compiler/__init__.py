"""The compiler: XLA's partitioner, and then weft's collectives. It starts in pipeline.py."""
