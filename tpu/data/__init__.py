"""Every kind of input, for any back end and any kind of model. It needs no Keras."""
