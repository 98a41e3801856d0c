"""The stages of `read_series`. They import pandas, so nothing imports them until a table is read.

cells     a file as named columns
numbers   a column of text as numbers
dates     a column as dates
columns   which columns are the time, the id and the targets
assembly  rows as series at even steps
"""
