"""File I/O: reading from directories, zip archives and cloud buckets, and writing results safely."""
