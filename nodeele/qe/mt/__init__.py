"""Inference with a pretrained translation model. This package needs the extra `pretrained`."""
