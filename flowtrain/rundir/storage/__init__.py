"""Files on a disk or in a bucket, behind one protocol."""
