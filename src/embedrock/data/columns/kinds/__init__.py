"""The kinds of column. A new kind is one file here, and one entry in `encoder.KINDS`."""
