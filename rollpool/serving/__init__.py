"""What `rollpool serve` offers to other programs. Workers import `math`, so this stays empty."""
