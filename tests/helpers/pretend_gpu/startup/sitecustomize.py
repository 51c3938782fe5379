"""Prepares each Python that starts on the pretend GPU and runs qtool, including those that another starts.

With PRETEND_GPU_JUDGED=1, qtool still judges its kernels' results, and so finds them all wrong.
"""

import os
import sys

# Verification's fresh processes must stay without qtool.
if not any(argument.endswith(("fresh_process.py", "c_process.py")) for argument in sys.orig_argv):
    from tests.helpers.pretend_gpu import host_arithmetic, unjudged

    host_arithmetic.begin()
    if not os.environ.get("PRETEND_GPU_JUDGED"):
        unjudged.begin()
