"""Jobs for worker processes, which import them by name."""

import os
import time
from dataclasses import dataclass


def run_check(device, check):
    if check.name == "hangs":
        time.sleep(600)
    if check.name == "crashes":
        os._exit(11)
    if check.name == "is wrong":
        raise ArithmeticError("2 values differ")


@dataclass(frozen=True)
class BrokenSpec:
    name = "broken"
    arch = "sm_90a"

    def program(self):
        raise RuntimeError("no such instruction")
