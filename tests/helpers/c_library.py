"""A .so's C interface, through ctypes."""

import ctypes
from contextlib import contextmanager
from ctypes import c_char_p, c_int32, c_size_t, c_void_p

import torch

OK, BAD_ARGUMENT, CONTEXT_FULL, BUFFER_TOO_SMALL, NO_SUCH_FILE, DAMAGED, OUT_OF_MEMORY, FAILED = range(8)


class Options(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("threads", "gpu", "use_mtp", "skip_checksum")),
        ("reserved", c_int32 * 12),
    )


class CError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Library:
    def __init__(self, path):
        self.c = ctypes.CDLL(str(path.absolute()))
        self.c.qtool_last_error.restype = c_char_p
        self.c.qtool_file_name.restype = c_char_p
        self.c.qtool_read_file.argtypes = (c_char_p, c_void_p, c_size_t)
        self.c.qtool_step.argtypes = (c_void_p, c_void_p, c_int32, c_int32, c_void_p, c_size_t)

    def check(self, status):
        if status != OK:
            raise CError(status, self.c.qtool_last_error().decode())

    def read_file(self, name):
        size = c_size_t()
        self.check(self.c.qtool_file_size(name.encode(), ctypes.byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        self.check(self.c.qtool_read_file(name.encode(), buffer, size))
        return buffer.raw

    @contextmanager
    def model(self, **options):
        handle = c_void_p()
        self.check(self.c.qtool_create(ctypes.byref(Options(**options)), ctypes.byref(handle)))
        try:
            yield Model(self, handle)
        finally:
            self.c.qtool_destroy(handle)


def integers(values):
    return (c_int32 * len(values))(*values)


class Model:
    def __init__(self, library, handle):
        self.c = library.c
        self.check = library.check
        self.handle = handle

    @property
    def length(self):
        return self.c.qtool_length(self.handle)

    def step(self, ids, rows=1):
        logits = torch.full((rows, self.c.qtool_vocab_size()), torch.nan)
        self.check(
            self.c.qtool_step(self.handle, integers(ids), len(ids), rows, logits.data_ptr(), logits.numel())
        )
        return logits

    def truncate(self, length):
        self.check(self.c.qtool_truncate(self.handle, length))

    def draft(self, next_token, count):
        guesses = (c_int32 * count)()
        self.check(self.c.qtool_draft(self.handle, next_token, guesses, count))
        return list(guesses)

    def forward(self, tokens, input_pos):
        """Take the arguments of the artifact's own forward."""
        self.truncate(int(input_pos[0]))
        if tokens.shape[1] == 1:
            return self.step(tokens.flatten().tolist(), rows=len(tokens))
        return torch.cat([self.step(row) for row in tokens.tolist()])


def export_tiny(folder, *, capacity):
    """Write a float model, beside its header and its `source`."""
    # The scripts that only call a library also import this module, and need neither of these.
    from qtool import api
    from tests.helpers import tiny

    source = tiny.write(folder / "source")
    return api.export(source, output=folder / "model.so", header=folder / "qtool.h", max_seq_length=capacity)
