"""Converting PLAIN pages of strings to the two buffers of an Arrow string array."""

from streamscale.errors import FormatError
from streamscale.jit.compiler import int64, kernel, uint64
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet.kernels.rle_decoding import is_index_page, load_word
from streamscale.parquet.kernels.thrift import copy_bytes


@kernel
def copy_strings(data: Bytes, pages: Records, offsets: Ints, characters: Bytes) -> None:
    """Concatenate the strings of `pages` in `characters`, and write their bounds to `offsets`.

    `decode_value_pages` must have set `first` and `present` for each page.
    """
    character_count = int64(0)
    offsets[0] = 0
    for page in pages:
        if is_index_page(page):
            continue
        offset = page.body + page.prefix
        page_stop = page.body + page.body_size
        for string_index in range(page.first, page.first + page.present):
            length = int64(load_word(data, uint64(offset)) & uint64(0xFFFF_FFFF))  # a 4-byte prefix
            start = offset + 4
            offset = start + length
            if offset > page_stop:
                raise FormatError("a string extends past the end of its page")
            character_count = copy_bytes(data[start:offset], characters, character_count)
            offsets[string_index + 1] = character_count
