"""A `tf.data.Dataset` on any back end. Only one who has such a dataset imports this."""
