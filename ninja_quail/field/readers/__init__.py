"""Parsing of CSV files and workbooks into a `Dataset`. Each module uses those listed before it.

tables : a file as rows of text, and locale-aware number parsing
schema : header detection and column roles (`InputTable`), including Movebank exports
times : dates and times
rows : one row as `MeasurementRecord`s, joined to the station table
grouping : assignment of rows to fixes or tracks, and their label columns
dataset : the entry point, `read_dataset`

A `ValueError` raised while one row is parsed skips that row, and its message becomes the reason in
`Results.skipped`. Any other `ValueError` rejects the file.
"""
