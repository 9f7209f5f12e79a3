"""What CSV, Excel and Parquet tables share."""
