"""Decodes image files and arrays into 8-bit greyscale scans."""
