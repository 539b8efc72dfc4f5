"""Images: tensors of height x width x 3 RGB bytes, which are decoded only when their pixels are needed."""

from neurodl.images.image import Image, as_image

__all__ = ["Image", "as_image"]
