"""A copy of one file with direct I/O on several threads. The floor uses it if it beats `cp`."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench.job import Job

BLOCK_BYTES = 4 << 20
THREAD_COUNT = 8


def copy_file(job: Job) -> None:
    byte_count = os.path.getsize(job.source)
    source = os.open(job.source, os.O_RDONLY)
    output = os.open(job.output, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(output, 0, byte_count + BLOCK_BYTES)
    offsets = range(0, byte_count, BLOCK_BYTES)
    offsets_by_thread = [offsets[index::THREAD_COUNT] for index in range(THREAD_COUNT)]
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        list(pool.map(partial(copy_blocks, source, output), offsets_by_thread))
    os.ftruncate(output, byte_count)


def copy_blocks(source: int, output: int, offsets: range) -> None:
    with mmap.mmap(-1, BLOCK_BYTES, flags=mmap.MAP_PRIVATE) as block:  # direct I/O needs alignment
        block.madvise(mmap.MADV_HUGEPAGE)  # small pages would split each write into many requests
        for offset in offsets:
            os.preadv(source, [block], offset)
            os.pwrite(output, block, offset)
