"""`report.html`: one page about a result, which works offline."""
