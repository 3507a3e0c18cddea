"""The engine and its back ends: from a batch of images to arrays of scores, on one device."""
