"""The tools of the verl jobs."""

import asyncio
import os
from pathlib import Path

from verl.tools.function_tool import function_tool


@function_tool
def divide(a: int, b: int) -> str:
    """Divide two numbers.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return str(a // b)


@function_tool
async def wait_for(file: str) -> str:
    """Hang until a file exists.

    Args:
        file: Its name, in the folder of the job.
    """
    while not Path(os.environ["VERL_JOB_FOLDER"], file).exists():
        await asyncio.sleep(0.05)
    return "there"
