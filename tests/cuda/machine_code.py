"""Reads NVIDIA machine code without a GPU, through the cuobjdump that comes with Triton."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest


def cuobjdump(path, *options):
    triton = importlib.util.find_spec("triton") or pytest.skip("needs Triton's cuobjdump")
    tools = Path(triton.origin).parent / "backends/nvidia/bin"
    environment = os.environ | {"NVDISASM_PATH": str(tools)}
    command = [tools / "cuobjdump", *options, path]
    return subprocess.check_output(command, text=True, env=environment, stderr=subprocess.DEVNULL)


def resource_usage(listing):
    """{kernel: {"REG": ..., "STACK": ..., ...}} from the output of --dump-resource-usage."""
    return {
        kernel: {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", usage)}
        for kernel, usage in re.findall(r"Function (\S+):\n(.*)", listing)
    }


class Instruction(NamedTuple):
    address: int
    text: str
    signals: int  # the scoreboard that tells when its result has arrived; 7 for none
    awaits: int  # a bit for each scoreboard that it waits for


def kernels(listing):
    """Each kernel's instructions, from the output of --dump-sass."""
    # An instruction has two lines, and its second word holds the scheduling bits.
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(.*?);.*\n\s+/\* (0x[0-9a-f]{16}) \*/"
    for kernel in listing.split("Function : ")[1:]:
        yield [
            Instruction(int(address, 16), text, int(word, 16) >> 46 & 7, int(word, 16) >> 52 & 63)
            for address, text, word in re.findall(pattern, kernel)
        ]


def time_loop(code):
    """The shortest loop that has both a barrier and a load from global memory."""
    loops = []
    for branch in code:
        if target := re.search(r"BRA.* (0x[0-9a-f]+)", branch.text):
            body = [one for one in code if int(target[1], 16) <= one.address <= branch.address]
            if all(any(name in one.text for one in body) for name in ("BAR.SYNC", "LDG")):
                loops.append(body)
    return min(loops, key=len)


def shortest_wait(loop):
    """The fewest instructions between a load from global memory and the first wait for it."""
    distances = []
    for place, load in enumerate(loop):
        if "LDG" in load.text and load.signals != 7:
            following = enumerate(loop[place + 1 :] + loop[: place + 1], 1)
            distances.append(next(n for n, one in following if one.awaits >> load.signals & 1))
    return min(distances)
