"""The kernels that parse a block of delimited text.

They load whole words, so `text` ends with `PADDING_BYTES` bytes that are not part of it.
`separator` and `escape` are byte values, and `escape` is -1 if there is no escape character.

`field_starts` has a row for each row of the text, with one entry more than there are columns.
Field `i` is `text[starts[i] : starts[i + 1] - 1]`, including its quotes.
"""
