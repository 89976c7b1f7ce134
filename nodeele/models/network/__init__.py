"""The Keras network. Only `backend`, `architecture` and `training` import TensorFlow."""
