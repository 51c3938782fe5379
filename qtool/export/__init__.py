"""From a checkpoint to an output: an artifact, a GGUF or a folder."""
