"""From a file to its lines or rows."""

from fw.data.readers.formats import Format, detect_format, read_lines, read_rows
from fw.data.readers.hub import read_hub

__all__ = ["Format", "detect_format", "read_hub", "read_lines", "read_rows"]
