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


def write_chrome_trace(file: IO[bytes], bundles: Iterable[tuple[str, list[Slice]]]) -> None:
    """Each bundle is one trace's slices, with the name of its section. They come in order of their start."""
    file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
    for number, event in enumerate(_events(bundles)):
        file.write((b",\n" if number else b"\n") + msgspec.json.encode(event))
    file.write(b"\n]}\n")


def _events(bundles: Iterable[tuple[str, list[Slice]]]) -> Iterator[dict[str, Any]]:
    sections: dict[str, int] = {}
    tracks: dict[str, list[tuple[int, int]]] = defaultdict(list)  # heaps of (free from, track)
    made = 0
    for section, slices in bundles:
        if section not in sections:
            sections[section] = len(sections) + 1
            yield {"ph": "M", "name": "process_name", "pid": sections[section], "args": {"name": section}}
        pid, free = sections[section], tracks[section]
        for lane in _lanes(slices):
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


def _lanes(slices: list[Slice]) -> list[list[Slice]]:
    """On one track, slices must nest or follow each other. One that does neither takes another lane."""
    lanes: list[tuple[list[Slice], list[int]]] = []
    for each in sorted(slices, key=lambda each: (each.start_us, -each.end_us)):
        for lane, open_until in lanes:
            while open_until and open_until[-1] <= each.start_us:
                open_until.pop()
            if not open_until or each.end_us <= open_until[-1]:
                lane.append(each)
                open_until.append(each.end_us)
                break
        else:
            lanes.append(([each], [each.end_us]))
    return [lane for lane, _ in lanes]
