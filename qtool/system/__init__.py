"""What qtool needs from the machine: files, memory, threads, other programs and progress reports."""
