"""Running a model, whatever file it came from: generation, evaluation and timing."""
