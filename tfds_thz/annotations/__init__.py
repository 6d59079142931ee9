"""Reads and writes annotation files, and assigns their objects to scans."""
