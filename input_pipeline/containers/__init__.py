"""Walks through containers without reading the images in them, and says where each part lies.

The usual libraries do not tell offsets, read whole records, or crash on a damaged file. Everything
here raises `ValueError` for damage, and `window.opened` turns that into a named error.
"""
