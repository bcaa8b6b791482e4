"""Opening a model: from a checkpoint, a model hub, or the user's own code."""

from squall.models.loading import open_model

__all__ = ["open_model"]
