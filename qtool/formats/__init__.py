"""Files on disk: the lazy checkpoint reader, the shard writer, codecs, and what artifacts carry."""
