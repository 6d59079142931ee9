"""A trained model: its file, preprocessing, prediction, ensembles and export."""
