"""Backbones, necks, heads and pretrained weights.

Submodule and variable names are the keys of stored weights: changing one breaks existing model files.
"""
