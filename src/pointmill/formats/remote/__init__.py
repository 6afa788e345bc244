"""Files on web servers and in S3. Only `transport` and `s3` need the extra `remote`."""
