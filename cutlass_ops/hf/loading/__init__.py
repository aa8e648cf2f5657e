"""Reads quantized checkpoints without the packages that wrote them.

transformers finds the files, builds the model and loads its plain tensors. The quantized ones are read here, a layer at
a time, by a reader for each format.
"""
