"""Files in folders, on HTTP servers and in S3. Importing it imports neither torch nor a network library."""
