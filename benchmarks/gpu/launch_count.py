"""The step that counts the launches of one token of Llama-3-8B on an H100. It needs no GPU.

They are those from which `qtool generate` captures its CUDA graph, with the ones that draw the next token.
"""

from collections import Counter

import imagined
import models
from setting import Setting, Step
from workers import Case

from qtool.runtime.replay.recording import token_launches


def _count() -> list[dict]:
    with imagined.gpu():
        program = token_launches(imagined.decoder(models.LLAMA_3_8B))
    counts = Counter(launch.kernel for launch in program)
    rows = [{"kernel": kernel, "launches": count} for kernel, count in counts.most_common()]
    return [{"launches": len(program), "dependent": sum(launch.dependent for launch in program)}, *rows]


def launches(setting: Setting) -> Step:
    """This has the true shape at any size of the other steps."""
    return Step([Case({"kernel": "all"}, _count, spoils_process=True)])
