"""A pretend H100, on which a real CUDA build of torch runs. It finds wrong calls, and never wrong numbers.

    csrc/               its runtime and driver, which check each call, and run no kernel
    libraries.py        compiles those
    machine.py          runs a program on it, and reads its log
    host_arithmetic.py  computes torch's own ops on the CPU, since its memory is the host's
    unjudged.py         stops qtool from judging the results of its own kernels
    misuses.py          breaks each of its rules, to test it

`make cuda-torches` installs the oldest and the newest torch that qtool allows. Then, for example:

    python -m tests.helpers.pretend_gpu newest -m qtool generate MODEL --prompt Hello
"""
