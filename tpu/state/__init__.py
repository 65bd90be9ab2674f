"""The training state on any back end: what it computes, and its way to a checkpoint and back."""
