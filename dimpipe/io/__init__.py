"""File formats, each with its reader and any writer.

`dispatch` opens an input, in these stages:

1. `options` says what the user asked for, and `request` adds what the caller needs.
2. `files` expands the patterns, `remote` copies URLs, and `folders` picks the data files, by the
   logs that `lakes` finds. `formats` tells which reader each needs, by its name or `signatures`.
3. That reader returns a Dataset, with the features that `columns` chooses.
4. `combining` stacks several files, and `label_files` joins labels from another.
5. `annotating` picks rows and columns, and finds the weights and the categories.
6. `missing` leaves out empty columns and incomplete rows.

`writing` hands a table to the writer of its format.
"""
