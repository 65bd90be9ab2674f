"""Keras models, on any back end."""
