"""Writes spans in Chrome's trace format, which Perfetto opens."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import msgspec


class Slice(NamedTuple):
    name: str
    start_us: int
    end_us: int
    args: dict[str, Any]


def write_chrome_trace(file: IO[bytes], lanes: Iterable[tuple[str, list[Slice]]]) -> None:
    """A lane's slices nest or follow each other, in order of their start. It comes with its section."""
    file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
    for number, event in enumerate(_events(lanes)):
        file.write((b",\n" if number else b"\n") + msgspec.json.encode(event))
    file.write(b"\n]}\n")


def _events(lanes: Iterable[tuple[str, list[Slice]]]) -> Iterator[dict[str, Any]]:
    sections: dict[str, int] = {}
    tracks: dict[str, list[tuple[int, int]]] = defaultdict(list)  # heaps of (free from, track)
    made = 100  # above the sections' numbers, since Perfetto calls a track with its pid the main thread
    for section, lane in lanes:
        if section not in sections:
            sections[section] = len(sections) + 1
            yield {"ph": "M", "name": "process_name", "pid": sections[section], "args": {"name": section}}
        pid, free = sections[section], tracks[section]
        if free and free[0][0] < lane[0].start_us:
            track = heapq.heappop(free)[1]
        else:
            track = made = made + 1
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": track, "args": {"name": section}}
        heapq.heappush(free, (max(each.end_us for each in lane), track))
        for name, start_us, end_us, args in lane:
            yield {
                "ph": "X",
                "name": name,
                "pid": pid,
                "tid": track,
                "ts": start_us,
                "dur": end_us - start_us,
                "args": args,
            }
