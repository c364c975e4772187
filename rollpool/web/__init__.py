"""What `--http` serves. Nothing imports this package unless that flag is given."""
