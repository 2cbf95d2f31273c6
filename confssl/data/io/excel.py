"""The reader for workbooks: calamine, the choice of the sheet that contains the table, and merged cells."""

import io
import re
import zipfile
from dataclasses import dataclass
from datetime import date, datetime, time
from xml.etree.ElementTree import Element, ParseError, iterparse

lazy from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from confssl.core.errors import InputError
from confssl.data.io.cells import (
    COMMENT_PREFIX,
    Cells,
    Row,
    check_column_count,
    choose_layout,
    collect_rows,
    find_header,
    normalize_name,
    sample_rows,
)
from confssl.data.io.filesystem import open_file

type CellRange = tuple[tuple[int, int], tuple[int, int]]
"""The zero-based row and column of the first and the last cell."""

_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)
_MIN_MEASUREMENTS = 3
_MAX_EMPTY_CELLS = 10_000_000
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_XLSX_CELL_BEYOND_Z = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{2,3})(\d+)"[^>]*(?<!/)>(?!</)')


@dataclass(frozen=True)
class _Sheet:
    label: str
    rows: list[list[str]]
    merged_ranges: list[CellRange]
    sample: list[Row]
    header: Row

    @property
    def names(self) -> set[str]:
        return {normalize_name(name) for name in self.header[1] if name}

    @property
    def first_rows(self) -> list[list[str]]:
        return [cells for number, cells in self.sample if number > self.header[0]]

    def count_numbers(self, column: str | None) -> int:
        """Count the numbers among the first cells of `column`, or of all columns."""
        names = enumerate(map(normalize_name, self.header[1]))
        indices = [index for index, name in names if column is None or name == normalize_name(column)]
        return sum(bool(_NUMBER.fullmatch(row[index])) for row in self.first_rows for index in indices)


def is_workbook(url: str) -> bool:
    return url.lower().endswith((".xlsx", ".xlsm", ".xls", ".ods"))


def read_workbook(url: str, known_column: str | None, target: str | None) -> Cells:
    """Return the cells of the one sheet that contains the table. A merged cell in the column `target` is an error."""
    with open_file(url) as file:
        content = file.read()
    try:
        sheets = _read_sheets(url, content, known_column)
    except (CalamineError, zipfile.BadZipFile, ParseError) as error:
        raise InputError(f"{url}: cannot be opened as a workbook ({error}). Save it again.") from error
    # A sheet of notes may name the columns too, but has fewer numbers below them.
    sheets.sort(key=lambda sheet: (sheet.count_numbers(known_column), len(sheet.names)), reverse=True)
    label = choose_layout(url, {sheet.label: sheet.sample for sheet in sheets}, known_column)
    table = next(sheet for sheet in sheets if sheet.label == label)
    sheets.remove(table)
    if others := [sheet.label for sheet in sheets if _is_continuation(sheet, table, known_column)]:
        raise InputError(
            f"{url}: the sheets {' and '.join([label, *others])} each hold rows of the table. "
            "Put them on one sheet, with a column that distinguishes them, or keep only one."
        )
    header = _fill_merged_cells(url, table, target)
    return collect_rows(url, enumerate(table.rows[header[0] :], header[0] + 1), header)


def _read_sheets(url: str, content: bytes, known_column: str | None) -> list[_Sheet]:
    """Return the worksheets that are not empty."""
    ods_ranges = None
    if content.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(content))
        _check_xlsx_extent(url, archive)
        ods_ranges = _read_ods_merged_ranges(url, archive) if "content.xml" in archive.namelist() else None
    workbook, sheets = CalamineWorkbook.from_filelike(io.BytesIO(content)), []
    for metadata in (metadata for metadata in workbook.sheets_metadata if metadata.typ == SheetTypeEnum.WorkSheet):
        label = repr(metadata.name) + " (hidden)" * (metadata.visible != SheetVisibleEnum.Visible)
        sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=ods_ranges is None)
        check_column_count(f"{url}, sheet {label}", sheet.width)
        rows = [list(map(_format_value, row)) for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)]
        merged_ranges = sheet.merged_cell_ranges if ods_ranges is None else ods_ranges[metadata.name]
        if sample := sample_rows(enumerate(rows, 1)):
            sheets.append(_Sheet(label, rows, merged_ranges, sample, find_header(sample, known_column)))
    return sheets


def _format_value(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(datetime.combine(value, time()) if type(value) is date else value).strip()


def _is_continuation(sheet: _Sheet, table: _Sheet, known_column: str | None) -> bool:
    """Return whether `sheet` contains more rows of `table`, as opposed to notes or a lookup table."""

    def mark_numbers(row: list[str]) -> list[bool]:
        return [bool(_NUMBER.fullmatch(cell)) for cell in row if cell]

    shared_count = len(sheet.names & table.names)
    if known_column and normalize_name(known_column) in sheet.names:
        return bool(sheet.first_rows and shared_count > 1) or sheet.count_numbers(known_column) >= _MIN_MEASUREMENTS
    if shared_count > 1:
        # Its target may have another name. A list of the variables' levels has no additional column.
        may_have_target = not known_column or max(len(table.names) - 1, shared_count + 1) <= len(sheet.names)
        return bool(sheet.first_rows) and 2 * shared_count > len(table.names) and may_have_target
    # It may continue the table without a header.
    pattern = mark_numbers(sheet.header[1])
    return len(pattern) > 2 and any(pattern) and pattern in map(mark_numbers, table.first_rows)


def _fill_merged_cells(url: str, sheet: _Sheet, target: str | None) -> Row:
    """Copy each merged value to the cells that it covers, in place, and return the header."""
    rows, header_top = sheet.rows, sheet.header[0] - 1
    has_values = [any(row) for row in rows]
    ranges = [
        (top, left, min(bottom, len(rows) - 1), min(right, len(rows[0]) - 1))
        for (top, left), (bottom, right) in sheet.merged_ranges
        if top < len(rows) and left < len(rows[0]) and rows[top][left]
    ]
    # A header may span several rows, with a title above each group of columns. The lowest name is used.
    header_ranges = [(top, left, bottom) for top, left, bottom, _ in ranges if top <= header_top <= bottom]
    header_bottom = max((bottom for _, _, bottom in header_ranges), default=header_top)
    names = [next(filter(None, cells[::-1]), "") for cells in zip(*rows[header_top : header_bottom + 1], strict=True)]
    for top, left, _ in header_ranges:
        names[left] = names[left] or rows[top][left]
    for top, left, bottom, right in ranges:
        if top <= header_bottom or (value := rows[top][left]).startswith(COMMENT_PREFIX):
            continue
        # Cells that are merged only for layout cover empty rows or unnamed columns.
        columns = [column for column in range(left, right + 1) if names[column]]
        covered = [(row, column) for row in range(top, bottom + 1) if has_values[row] for column in columns]
        if target and len(covered) > 1 and normalize_name(target) in (normalize_name(names[c]) for c in columns):
            raise InputError(
                f"{url}, line {top + 1}: {value!r} is merged over {len(covered)} cells, among them the target "
                f"{target!r}. Give each measurement a separate cell, or remove the line."
            )
        for row, column in covered:
            rows[row][column] = value
    return header_bottom + 1, names


def _check_xlsx_extent(url: str, archive: zipfile.ZipFile) -> None:
    """Reject an oversized sheet before calamine allocates its whole bounding box, which can abort the process."""
    for member in archive.namelist():
        if re.fullmatch(r"xl/worksheets/[^/]+\.xml", member):
            xml = archive.read(member)
            if row_by_column := dict(_XLSX_CELL_BEYOND_Z.findall(xml)):
                letters = max(row_by_column, key=lambda name: (len(name), name))
                width = sum((letter - ord("@")) * 26**power for power, letter in enumerate(reversed(letters)))
                location = f"{url}, cell {(letters + row_by_column[letters]).decode()}"
                _check_extent(location, width, xml.count(b"row>"), xml.count(b"c>"))


def _read_ods_merged_ranges(url: str, archive: zipfile.ZipFile) -> dict[str, list[CellRange]]:
    """Return the merged ranges by sheet, which calamine does not support for ODS, and reject an oversized sheet."""
    ranges_by_sheet: dict[str, list[CellRange]] = {}
    ranges: list[CellRange] = []
    row = height = width = cell_count = 0
    for _, element in iterparse(io.BytesIO(archive.read("content.xml"))):
        if element.tag == f"{_ODS_TABLE}table-row":
            row_repeats, column = _get_count(element, "rows-repeated"), 0
            for cell in element:
                column_repeats = _get_count(cell, "columns-repeated")
                if len(cell) or any(key.endswith("}value-type") for key in cell.attrib):
                    end = row + _get_count(cell, "rows-spanned") - 1, column + _get_count(cell, "columns-spanned") - 1
                    if end != (row, column):
                        ranges.append(((row, column), end))
                    height, width = row + row_repeats, max(width, column + column_repeats)
                    cell_count += row_repeats * column_repeats
                column += column_repeats
            row += row_repeats
            element.clear()
        elif element.tag == f"{_ODS_TABLE}table":
            name = element.get(f"{_ODS_TABLE}name", "")
            _check_extent(f"{url}, sheet {name!r}", width, height, cell_count)
            ranges_by_sheet[name], ranges = ranges, []
            row = height = width = cell_count = 0
    return ranges_by_sheet


def _get_count(element: Element, attribute: str) -> int:
    return int(element.get(f"{_ODS_TABLE}number-{attribute}", 1))


def _check_extent(location: str, width: int, height: int, cell_count: int) -> None:
    check_column_count(location, width)
    if width * height > max(_MAX_EMPTY_CELLS, 10 * cell_count):
        raise InputError(f"{location}: cells far from the table extend the sheet to {width:,} columns. Remove them.")
