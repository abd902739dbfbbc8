"""Reads files and frames: sources give Arrow batches, parsers make arrays, readers make Panels."""
