"""The classic CNNs as an image-classification service."""
