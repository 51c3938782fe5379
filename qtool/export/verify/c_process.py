"""A script that runs a `.so` through its C interface, as a program without torch would, and saves its logits.

python c_process.py LIBRARY REQUEST_FILE LOGITS_FILE

The request is JSON, and the logits are raw float32. Unless the library links to libtorch, the script needs
only Python's own modules.
"""

import ctypes
import json
import sys
from pathlib import Path

_OPTION_FIELDS = 16  # qtool_options starts with `threads` and `gpu`.


def main(path: str, request_file: str, logits_file: str) -> None:
    request = json.loads(Path(request_file).read_text())
    if request["needs_libtorch"]:
        import torch  # noqa: F401
    library = ctypes.CDLL(path)
    library.qtool_last_error.restype = ctypes.c_char_p

    def check(status: int) -> None:
        if status:
            raise RuntimeError(library.qtool_last_error().decode(errors="replace"))

    # Each file is checked against its CRC as it is read.
    library.qtool_file_name.restype = ctypes.c_char_p
    index = 0
    while name := library.qtool_file_name(index):
        size = ctypes.c_size_t()
        check(library.qtool_file_size(name, ctypes.byref(size)))
        check(library.qtool_read_file(name, ctypes.create_string_buffer(size.value), size))
        index += 1

    options = (ctypes.c_int32 * _OPTION_FIELDS)(request["threads"], request["gpu"])
    model = ctypes.c_void_p()
    check(library.qtool_create(options, ctypes.byref(model)))
    with Path(logits_file).open("wb") as output:
        for call in request["calls"]:
            tokens = (ctypes.c_int32 * len(call["tokens"]))(*call["tokens"])
            logits = (ctypes.c_float * (call["rows"] * library.qtool_vocab_size()))()
            room = ctypes.c_size_t(len(logits))
            check(library.qtool_truncate(model, call["start"]))
            check(library.qtool_step(model, tokens, len(tokens), call["rows"], logits, room))
            output.write(logits)
    library.qtool_destroy(model)


if __name__ == "__main__":
    main(*sys.argv[1:])
