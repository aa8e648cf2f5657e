"""A `generate()` whose passes are compiled once for each kind of layer, and replayed as CUDA graphs.

| file | job |
|---|---|
| `engine` | takes the place of `model.generate`, and keeps what outlives a call |
| `loop` | chooses tokens, on the GPU or with transformers' processors |
| `passes` | runs one call's prompt and steps: compiled where it can, else on the model itself |
| `layerwise` | runs a prompt with images or embeddings: the model's own forward, on compiled layers |
| `library`, `program`, `tracing` | cut the model into pieces, and keep their compiled code |
| `rehearsal` | finds the kernels to compile ahead |
| `snapshot`, `template` | tell whether the model has changed, and which layers are alike |
| `stand_ins`, `recurrence`, `rotary` | what the model is traced with, in place of its own cache, mask and so on |
| `cache`, `sampler`, `workspace`, `graphs` | the memory that CUDA graphs use, and the graphs |
"""
