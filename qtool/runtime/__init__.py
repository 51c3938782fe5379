"""Running a model, whatever file it came from: loading it as a runner, sampling, generation and chats."""
