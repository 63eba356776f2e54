"""The result store: a folder of Parquet files a run, with DuckDB views over them."""
