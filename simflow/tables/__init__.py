"""Tables typed by hand or saved by a spreadsheet: their headers, rows and numbers."""
