"""The one way from encoded images to scores: decode, resize, cut views, batch, run, reduce."""
