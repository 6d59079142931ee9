"""Renders metrics as HTML pages, tables and charts."""
