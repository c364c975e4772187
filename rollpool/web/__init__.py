"""What `--http` serves, and the page that reports share. It is imported only for those."""
