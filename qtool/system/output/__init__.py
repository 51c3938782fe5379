"""Where qtool writes: its cache, and outputs that appear whole or not at all."""

from qtool.system.output.checks import check_output, check_space
from qtool.system.output.inventory import MANIFEST, size_on_disk
from qtool.system.output.paths import cache_dir, check_unicode, folder_of, user_path, write_whole
from qtool.system.output.staging import staged, state_folder
from qtool.system.output.units import human_size, human_time

__all__ = [
    "MANIFEST",
    "cache_dir",
    "check_output",
    "check_space",
    "check_unicode",
    "folder_of",
    "human_size",
    "human_time",
    "size_on_disk",
    "staged",
    "state_folder",
    "user_path",
    "write_whole",
]
