"""Scrub MindSpore's files: checkpoints by rewriting them, graphs by how each value is used."""
