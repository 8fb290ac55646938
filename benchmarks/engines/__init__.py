"""Inference engines, their launch commands and their knobs."""
